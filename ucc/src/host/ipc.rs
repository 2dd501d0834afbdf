//! Large collectives on device memory. If every member can open the others' memory, its GPU reads
//! that. Otherwise the members with device memory stage it, and the rest see no change.
//!
//! A member whose buffers have no IPC handle exports a bounce buffer instead. All members then work
//! in chunks, each of which is the same range of every block.
//!
//! As in `direct`, nobody writes to another's buffer, and a last step keeps each member until all
//! have read its own.
#![allow(unsafe_code)]

use std::ops::Range;

use rucx_ucp::Span;
use rucx_ucp::device::{Export, Import};
use rucx_ucs::wire::Reader;
use rucx_ucs::{Error, Result, Status};

use super::{Exported, Host, KeySlot};
use crate::call::{Call, Collective};
use crate::device::{BOUNCE_LEN, Job, MAX_PARTS};
use crate::local::{Neighbour, run_in_chunks};
use crate::memory::{Part, WritableSpan, pieces, share};
use crate::reduce::Reducer;

/// Chunks start at multiples of this, so that kernels use their widest loads.
const CHUNK_ALIGNMENT: usize = 256;

/// Memory of another member, in an allocation that is open here.
#[derive(Clone)]
struct Imported {
    import: Import,
    address: u64,
    len: usize,
}

impl Imported {
    fn span(&self) -> Span<'_> {
        self.import.span(self.address, self.len).expect("it was checked when it was opened")
    }
}

/// What one member has exported. This member imports only what it reads, and none of its own.
#[derive(Clone, Default)]
struct Buffers {
    /// Whether `input` is a bounce buffer, which also takes the place of `output`.
    is_bounced: bool,
    input: Option<Imported>,
    output: Option<Imported>,
}

/// What this member has exported.
#[derive(Clone, Copy)]
enum Offer {
    Buffers,
    Bounce(WritableSpan<'static>),
}

/// A collective that all members run by IPC.
struct Plan<'a> {
    call: Call<'a>,
    /// This member's, if it has exported one.
    bounce: Option<WritableSpan<'a>>,
    members: Vec<Buffers>,
}

impl Plan<'_> {
    fn is_bounced(&self) -> bool {
        self.members.iter().any(|member| member.is_bounced)
    }

    fn blocks(&self) -> usize {
        if self.call.signature.collective.scatters() { self.members.len() } else { 1 }
    }

    /// The bytes of each chunk within a block.
    fn chunks(&self) -> impl Iterator<Item = Range<usize>> + use<> {
        let block_len = self.call.signature.block_len();
        let most = BOUNCE_LEN / self.blocks() / CHUNK_ALIGNMENT * CHUNK_ALIGNMENT;
        pieces(block_len, if self.is_bounced() { most } else { block_len })
    }

    /// A `chunk` of one block of what `member` has exported, or else of this member's own input.
    /// A bounce buffer has that chunk of all blocks, back to back.
    fn locate<'s>(
        &'s self,
        member: usize,
        imported: Option<&'s Imported>,
        block: usize,
        chunk: &Range<usize>,
    ) -> Span<'s> {
        let block_len = self.call.signature.block_len();
        match imported.map(Imported::span) {
            Some(bounce) if self.members[member].is_bounced => bounce.block(block, chunk.len()),
            span => span.unwrap_or(self.call.input).block(block, block_len).part(chunk.clone()),
        }
    }
}

/// Fails if these ranks of one host can never use IPC.
pub(crate) fn check_ipc(members: &[Neighbour]) -> Result<()> {
    // A handle opens the whole allocation, for writing too, so another user must not get it.
    let cause = if !members.iter().all(|member| member.is_same_user) {
        "a rank belongs to another user"
    } else if members.len() > MAX_PARTS {
        "the host has too many ranks"
    } else {
        return Ok(());
    };
    Err(Error::new(Status::Unsupported, cause))
}

impl Host<'_> {
    /// [`run`](Self::run), for a call with a buffer on a device.
    pub(crate) async fn run_on_device(
        &mut self,
        call: Call<'_>,
        reducer: Option<&Reducer>,
    ) -> Result<()> {
        let (local, signature, size) = (self.local, call.signature, self.members.len());
        if signature.input_len(size) <= self.small {
            let run = async |chunk: &Call<'_>| self.run(chunk, reducer).await;
            return run_in_chunks(local, call, signature.count, run).await;
        }
        let plan = self.agree_on_ipc(call).await?;
        if let Some(plan) = &plan {
            for chunk in plan.chunks() {
                self.run_chunk(plan, chunk).await?;
            }
            rucx_ucs::log!(debug, rank = local.rank, "a collective has run on the GPU");
        }
        local.accelerator.end_reading();
        match plan {
            Some(_) => Ok(()),
            None if size == 1 => {
                run_in_chunks(local, call, 1, async |chunk| self.run(chunk, reducer).await).await
            }
            None => {
                let round = self.round(&signature, reducer);
                let run = async |chunk: &Call<'_>| self.run_staged(*chunk, reducer).await;
                run_in_chunks(local, call, round, run).await
            }
        }
    }

    /// Exchanges signatures and IPC handles. All members get the buffers that they need, or none does.
    async fn agree_on_ipc<'c>(&mut self, call: Call<'c>) -> Result<Option<Plan<'c>>> {
        let (local, header) = (self.local, call.signature.header());
        let explain = |error: &Error| {
            rucx_ucs::log!(debug, rank = local.rank, %error, "a collective on device memory is staged");
        };
        self.allocate_staging()?;
        let (exported, bounce) = match self.export_buffers(call).inspect_err(explain) {
            Ok(Offer::Buffers) => (Exported::Device, None),
            Ok(Offer::Bounce(bounce)) => (Exported::Bounce, Some(bounce)),
            Err(_) => (Exported::Nothing, None),
        };
        self.exchange_signatures(header, Span::from(&[exported as u8])).await?;
        let members = (0..self.members.len()).map(|member| {
            let is_bounced = self.has_exported(member, Exported::Bounce);
            (is_bounced || self.has_exported(member, Exported::Device))
                .then(|| Buffers { is_bounced, ..Buffers::default() })
        });
        let Some(members) = members.collect() else { return Ok(None) };
        let mut plan = Plan { call, bounce, members };
        let has_imported = self.import_buffers(&mut plan).await.inspect_err(explain).is_ok();
        let verdict = if has_imported { Exported::Device } else { Exported::Nothing };
        self.exchange_signatures(header, Span::from(&[verdict as u8])).await?;
        Ok((has_imported && self.have_all_exported(Exported::Device)).then_some(plan))
    }

    fn export_buffers(&self, call: Call<'_>) -> Result<Offer> {
        let (local, signature) = (self.local, call.signature);
        check_ipc(&self.members)?;
        local.accelerator.choose_gpu(&local.context, &call)?;
        let publish = |slot, buffer: Span<'_>, export: Export| {
            let address = (buffer.as_ptr().addr() as u64).to_le_bytes();
            local.control.write_key(slot, &[&address[..], &export.to_bytes()].concat())
        };
        if !self.others().any(|member| signature.receives(member)) {
            return Ok(Offer::Buffers);
        }
        let is_all_reduce = signature.collective == Collective::AllReduce;
        let output = if is_all_reduce { call.output } else { WritableSpan::empty() };
        let buffers = [(KeySlot::Input, call.input), (KeySlot::Output, output.span())];
        for (slot, buffer) in buffers.into_iter().filter(|(_, buffer)| !buffer.is_empty()) {
            let Ok(export) = local.accelerator.export(&local.context, buffer) else {
                let (bounce, export) = local.accelerator.export_bounce(&local.context)?;
                return publish(KeySlot::Input, bounce.span(), export)
                    .map(|()| Offer::Bounce(bounce));
            };
            publish(slot, buffer, export)?;
        }
        Ok(Offer::Buffers)
    }

    async fn import_buffers(&self, plan: &mut Plan<'_>) -> Result<()> {
        let (signature, size) = (plan.call.signature, self.members.len());
        let senders = signature.senders(size);
        let mut wanted = Vec::new();
        for member in self.others().filter(|it| signature.receives(self.me) && senders.contains(it))
        {
            if plan.members[member].is_bounced {
                wanted.push((member, KeySlot::Input, BOUNCE_LEN));
                continue;
            }
            wanted.push((member, KeySlot::Input, signature.input_len(size)));
            if signature.collective == Collective::AllReduce {
                wanted.push((member, KeySlot::Output, plan.call.output.len()));
            }
        }
        let (mut addresses, mut exports) = (Vec::new(), Vec::new());
        for &(member, slot, _) in &wanted {
            let bytes = self.members[member].control.read_key(slot)?;
            let mut reader = Reader::new(&bytes, "handle of a buffer");
            addresses.push(reader.u64()?);
            exports.push(Export::from_bytes(reader.array()?));
        }
        let (local, pause) = (self.local, || self.local.yield_now());
        let imports = local.accelerator.import(&local.context, exports, pause).await?;
        for ((member, slot, len), (address, import)) in
            wanted.into_iter().zip(addresses.into_iter().zip(imports))
        {
            import.span(address, len)?;
            let Buffers { input, output, .. } = &mut plan.members[member];
            let place = if matches!(slot, KeySlot::Input) { input } else { output };
            *place = Some(Imported { import, address, len });
        }
        Ok(())
    }

    async fn run_chunk(&mut self, plan: &Plan<'_>, chunk: Range<usize>) -> Result<()> {
        let Plan { call, bounce, members } = plan;
        let (signature, me, size) = (call.signature, self.me, members.len());
        if let Some(bounce) = bounce {
            let copy =
                |block| (bounce.block(block, chunk.len()), plan.locate(me, None, block, &chunk));
            self.run_job(&Job::copies((0..plan.blocks()).map(copy))).await?;
        }
        if plan.is_bounced() {
            self.step_together().await;
        }
        let (arithmetic, element) =
            ((signature.data_type, signature.op), signature.data_type.bytes());
        let block = if signature.collective.scatters() { me } else { 0 };
        let block_of = |it: usize| plan.locate(it, members[it].input.as_ref(), block, &chunk);
        let place_of = |sender| call.place_of(sender).part(chunk.clone());
        let job = match signature.collective {
            _ if !signature.receives(me) => Job::default(),
            // Each member reduces a share into memory of its own, from where all then copy it.
            Collective::AllReduce => {
                let share_of = |member| share(&(0..chunk.len() / element), member, size);
                let (mine, own_results) = (share_of(me), bounce.unwrap_or(place_of(me)));
                let sources = (0..size).map(|member| block_of(member).elements(&mine, element));
                let result = own_results.elements(&mine, element);
                self.run_job(&Job::reduction(arithmetic, sources, result)).await?;
                self.step_together().await;
                Job::copies(self.others().chain([me]).map(|member| {
                    let Buffers { input, output, .. } = &members[member];
                    let results = match output.as_ref().or(input.as_ref()) {
                        None => own_results.span(),
                        theirs => plan.locate(member, theirs, 0, &chunk),
                    };
                    let range = share_of(member);
                    (place_of(me).elements(&range, element), results.elements(&range, element))
                }))
            }
            Collective::Reduce | Collective::ReduceScatter => {
                Job::reduction(arithmetic, (0..size).map(block_of), place_of(me))
            }
            _ => {
                let senders = self.others().chain([me]);
                let senders = senders.filter(|member| signature.senders(size).contains(member));
                Job::copies(senders.map(|sender| (place_of(sender), block_of(sender))))
            }
        };
        self.run_job(&job).await?;
        self.step_together().await;
        Ok(())
    }

    /// If a member has taken its buffers back by the end of the job this never ends. That member's
    /// failure notice then fails the communicator.
    async fn run_job(&self, job: &Job) -> Result<()> {
        let is_exported = || !self.members.iter().any(|member| member.control.is_abandoned());
        // SAFETY: the job before has finished, and `run_chunk` makes jobs from the imports, the
        // bounce buffer and the call's buffers. They write only the output and the bounce buffer.
        if !unsafe { self.local.accelerator.start_on_imports(job, is_exported) }? {
            self.confirm_buffers().await;
            self.local.wait_for(&self.members, |_| false).await;
        }
        self.local.wait_for_device().await?;
        self.confirm_buffers().await;
        Ok(())
    }
}
