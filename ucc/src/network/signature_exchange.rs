//! The first step of every collective across hosts, which is the same for any call of any size.
//!
//! The ranks of each host exchange signatures, the leaders do so by recursive doubling, and each host
//! exchanges once more to pass on the outcome. So no rank goes on unless all agree.
//!
//! The data of a small collective travels inline. For a reduction that is the partial result, and
//! otherwise all inputs side by side, with zeros for those that have not arrived yet.

use rucx_ucp::Span;
use rucx_ucs::Result;

use super::Network;
use super::topology::Team;
use crate::call::{Call, Header, Signature, agree};
use crate::host::{Host, deliver};
use crate::local::{MAX_PAYLOAD, TagClass};
use crate::memory::{Part, WritableSpan};
use crate::reduce::{Form, Reducer};
use crate::schedule::Schedule;

const HEADER_LEN: usize = size_of::<Header>();

/// The message that a leader sends, and the one that it receives.
pub(super) struct ExchangeBuffers([u8; HEADER_LEN + MAX_PAYLOAD], [u8; HEADER_LEN + MAX_PAYLOAD]);

impl Default for ExchangeBuffers {
    fn default() -> Self {
        Self([0; _], [0; _])
    }
}

/// The length of the inline data, if the collective is small.
pub(super) fn inline_len(signature: &Signature, size: usize) -> Option<usize> {
    let copies = if signature.collective.reduces() {
        signature.data_type.partial().bytes() / signature.data_type.bytes()
    } else {
        signature.senders(size).len()
    };
    signature.input_len(size).checked_mul(copies).filter(|&len| len <= MAX_PAYLOAD)
}

impl Network<'_> {
    /// Exchanges the signatures of `call`, and says whether that has finished it, as it does a small one.
    pub(super) async fn exchange_signatures(
        &mut self,
        host: &mut Host<'_>,
        call: Call<'_>,
        reducer: Option<&Reducer>,
    ) -> Result<bool> {
        let (signature, rank, size) = (call.signature, self.local.rank, self.local.size);
        let (header, small) = (signature.header(), inline_len(&signature, size));
        let (len, input_len) = small.map_or((0, 0), |len| (len, signature.input_len(size)));
        let senders = signature.senders(size);
        let place = |sender: usize| (sender - senders.start) * input_len;
        host.exchange_signatures(header, call.input.part(0..call.input.len().min(input_len)))
            .await?;

        let leads = host.members()[0].rank == rank;
        if leads {
            let inline = &mut self.buffers.0[HEADER_LEN..][..len];
            if let Some(reducer) = reducer {
                let input_of = |member| host.payload(member, input_len);
                reducer.between(Form::Element, Form::Partial).fold(
                    host.members().len(),
                    input_of,
                    inline.into(),
                    None,
                );
            } else {
                inline.fill(0);
                for (index, member) in
                    host.members().iter().enumerate().filter(|(_, m)| senders.contains(&m.rank))
                {
                    WritableSpan::from(&mut inline[place(member.rank)..])
                        .write(host.payload(index, input_len));
                }
            }
            host.confirm_payloads().await;
            self.recursive_doubling(header, len, reducer).await?;
        }
        host.exchange_signatures(
            header,
            Span::from(&self.buffers.0[HEADER_LEN..][..if leads { len } else { 0 }]),
        )
        .await?;
        if small.is_none() {
            return Ok(false);
        }

        let inline = host.payload(0, len);
        match reducer.map(|reducer| reducer.between(Form::Partial, Form::Element)) {
            Some(finish) if signature.receives(rank) => {
                let block = if signature.collective.scatters() { rank } else { 0 };
                finish.convert(
                    inline.block(block, signature.count * finish.source_size()),
                    call.output,
                );
            }
            Some(_) => {}
            None => deliver(&call, rank, size, |sender| inline.part(place(sender)..len), None),
        }
        host.confirm_payloads().await;
        Ok(true)
    }

    /// Merges the leaders' inline data of `len` bytes.
    async fn recursive_doubling(
        &mut self,
        header: Header,
        len: usize,
        reducer: Option<&Reducer>,
    ) -> Result<()> {
        let (local, team) = (self.local, Team::Leaders(&self.topology, 0));
        let me = team.member_of(local.rank).expect("only leaders get here");
        let ExchangeBuffers(ours, theirs) = &mut *self.buffers;
        ours[..HEADER_LEN].copy_from_slice(header.map(u64::to_le_bytes).as_flattened());
        for step in Schedule::Doubling.steps(me, team.len()) {
            let send =
                step.send.map(|to| (team.rank_of(to.peer), Span::from(&ours[..HEADER_LEN + len])));
            let receive = step
                .receive
                .as_ref()
                .map(|from| (team.rank_of(from.peer), WritableSpan::from(&mut theirs[..])));
            local.exchange(TagClass::Signature, send, receive).await?;
            let Some(from) = step.receive else { continue };
            let words = theirs.as_chunks().0;
            agree(
                team.rank_of(from.peer),
                [words[0], words[1]].map(u64::from_le_bytes),
                local.rank,
                header,
            )?;
            let (ours, theirs) = (&mut ours[HEADER_LEN..][..len], &theirs[HEADER_LEN..][..len]);
            match reducer {
                _ if !step.combines => ours.copy_from_slice(theirs),
                Some(reducer) => {
                    super::combine(reducer, ours.into(), theirs.into(), me < from.peer)
                }
                None => ours.iter_mut().zip(theirs).for_each(|(ours, theirs)| *ours |= theirs),
            }
        }
        Ok(())
    }
}
