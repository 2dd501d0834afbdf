//! Large collectives on device memory. If every member can open the others' buffers, its GPU reads
//! them where they lie. Otherwise the members with device memory stage it, and the rest see no change.
//!
//! As in `direct`, nobody writes to another's buffer, and a last step keeps each member until all
//! have read its own.
#![allow(unsafe_code)]

use rucx_ucp::Span;
use rucx_ucp::device::{Export, Import};
use rucx_ucs::wire::Reader;
use rucx_ucs::{Error, Result, Status};

use super::{Exported, Host, KeySlot};
use crate::call::{Call, Collective};
use crate::device::{Job, MAX_PARTS};
use crate::local::run_in_chunks;
use crate::memory::{Part, WritableSpan, share};
use crate::reduce::Reducer;

/// A buffer of another member, as its address there and the open allocation around it.
type Imported = (u64, Import);

/// By member. This member's own are `None`, and so are those that it does not read.
struct Buffers {
    inputs: Vec<Option<Imported>>,
    outputs: Vec<Option<Imported>>,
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
        let buffers = self.agree_on_ipc(call).await?;
        if let Some(buffers) = &buffers {
            self.run_ipc(call, buffers).await?;
        }
        local.accelerator.end_reading();
        match buffers {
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
    async fn agree_on_ipc(&mut self, call: Call<'_>) -> Result<Option<Buffers>> {
        let (local, header) = (self.local, call.signature.header());
        let explain = |error: &Error| {
            rucx_ucs::log!(debug, rank = local.rank, %error, "a collective on device memory is staged");
        };
        let exported = |is_able| [if is_able { Exported::Device } else { Exported::Nothing } as u8];
        self.allocate_staging()?;
        let has_exported = self.export_buffers(call).inspect_err(explain).is_ok();
        self.exchange_signatures(header, Span::from(&exported(has_exported))).await?;
        if !self.have_all_exported(Exported::Device) {
            return Ok(None);
        }
        let buffers = self.import_buffers(call).await.inspect_err(explain).ok();
        self.exchange_signatures(header, Span::from(&exported(buffers.is_some()))).await?;
        Ok(buffers.filter(|_| self.have_all_exported(Exported::Device)))
    }

    fn export_buffers(&self, call: Call<'_>) -> Result<()> {
        let (local, unsupported) =
            (self.local, |cause| Err(Error::new(Status::Unsupported, cause)));
        // A handle opens the whole allocation, for writing too, so another user must not get it.
        if !self.members.iter().all(|member| member.is_same_user) {
            return unsupported("a rank belongs to another user");
        }
        if self.members.len() > MAX_PARTS {
            return unsupported("the host has too many ranks");
        }
        local.accelerator.choose_gpu(&local.context, &call)?;
        let is_all_reduce = call.signature.collective == Collective::AllReduce;
        let output = if is_all_reduce { call.output } else { WritableSpan::empty() };
        for (slot, buffer) in [(KeySlot::Input, call.input), (KeySlot::Output, output.span())] {
            if !buffer.is_empty() && self.members.len() > 1 {
                let export = local.accelerator.export(&local.context, buffer)?;
                let address = (buffer.as_ptr().addr() as u64).to_le_bytes();
                local.control.write_key(slot, &[&address[..], &export.to_bytes()].concat())?;
            }
        }
        Ok(())
    }

    async fn import_buffers(&self, call: Call<'_>) -> Result<Buffers> {
        let (signature, size) = (call.signature, self.members.len());
        let senders = signature.senders(size);
        let mut wanted = Vec::new();
        for member in self.others().filter(|it| signature.receives(self.me) && senders.contains(it))
        {
            wanted.push((member, KeySlot::Input, signature.input_len(size)));
            if signature.collective == Collective::AllReduce {
                wanted.push((member, KeySlot::Output, call.output.len()));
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
        let mut buffers = Buffers { inputs: vec![None; size], outputs: vec![None; size] };
        for ((member, slot, len), imported) in
            wanted.into_iter().zip(addresses.into_iter().zip(imports))
        {
            imported.1.span(imported.0, len)?;
            match slot {
                KeySlot::Input => buffers.inputs[member] = Some(imported),
                _ => buffers.outputs[member] = Some(imported),
            }
        }
        Ok(buffers)
    }

    async fn run_ipc(&mut self, call: Call<'_>, buffers: &Buffers) -> Result<()> {
        let (signature, me, size) = (call.signature, self.me, self.members.len());
        let (arithmetic, element) =
            ((signature.data_type, signature.op), signature.data_type.bytes());
        let block_of = |member: usize| {
            let input = span_of(&buffers.inputs[member], signature.input_len(size));
            signature.meant_for(input.unwrap_or(call.input), me)
        };
        let job = match signature.collective {
            _ if !signature.receives(me) => Job::default(),
            // Each member reduces a share into its own output, from where the others then copy it.
            Collective::AllReduce => {
                let share_of = |member| share(&(0..signature.count), member, size);
                let mine = share_of(me);
                let sources = (0..size).map(|member| block_of(member).elements(&mine, element));
                let result = call.output.elements(&mine, element);
                self.run_job(&Job::reduction(arithmetic, sources, result)).await?;
                self.step_together().await;
                Job::copies(self.others().filter_map(|member| {
                    let output = span_of(&buffers.outputs[member], call.output.len())?;
                    let range = share_of(member);
                    Some((call.output.elements(&range, element), output.elements(&range, element)))
                }))
            }
            Collective::Reduce | Collective::ReduceScatter => {
                Job::reduction(arithmetic, (0..size).map(block_of), call.output)
            }
            _ => {
                let senders = self.others().chain([me]);
                let senders = senders.filter(|member| signature.senders(size).contains(member));
                Job::copies(senders.map(|sender| (call.place_of(sender), block_of(sender))))
            }
        };
        self.run_job(&job).await?;
        self.step_together().await;
        rucx_ucs::log!(debug, rank = self.local.rank, "a collective has run on the GPU");
        Ok(())
    }

    /// If a member has taken its buffers back by the end of the job this never ends. That member's
    /// failure notice then fails the communicator.
    async fn run_job(&self, job: &Job) -> Result<()> {
        let is_exported = || !self.members.iter().any(|member| member.control.is_abandoned());
        // SAFETY: the job before has finished, and `run_ipc` makes jobs from the imports and the
        // call's buffers, of which they write only the output.
        if !unsafe { self.local.accelerator.start_on_imports(job, is_exported) }? {
            self.confirm_buffers().await;
            self.local.wait_for(&self.members, |_| false).await;
        }
        self.local.wait_for_device().await?;
        self.confirm_buffers().await;
        Ok(())
    }
}

fn span_of(buffer: &Option<Imported>, len: usize) -> Option<Span<'_>> {
    let (address, import) = buffer.as_ref()?;
    Some(import.span(*address, len).expect("it was checked when it was opened"))
}
