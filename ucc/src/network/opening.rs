//! The first step of every collective across hosts, which is the same for any call of any size.
//!
//! Each host opens, its leader runs recursive doubling with the other leaders, and the host opens
//! again to hear the outcome. Every message has the signature, so no rank gets through unless all
//! agree. A small collective rides along as an image: the partial result of a reduction, or else
//! all inputs side by side, with zeros for those that have not been heard of.

use rucx_ucp::Span;
use rucx_ucs::Result;

use super::Network;
use super::topology::Team;
use crate::call::{Call, Header, Signature, agree};
use crate::host::{Host, deliver};
use crate::local::{MAX_PAYLOAD, TagClass};
use crate::memory::{Part, Sink};
use crate::reduce::{Form, Reducer};
use crate::schedule::Schedule;

const HEADER_LEN: usize = size_of::<Header>();

/// The message that a leader sends, and the one that it receives.
pub(super) struct Envelopes([u8; HEADER_LEN + MAX_PAYLOAD], [u8; HEADER_LEN + MAX_PAYLOAD]);

impl Default for Envelopes {
    fn default() -> Self {
        Self([0; _], [0; _])
    }
}

/// The length of the image, if the collective is small.
pub(super) fn image_len(signature: &Signature, size: usize) -> Option<usize> {
    let copies = if signature.collective.reduces() {
        signature.data_type.partial().bytes() / signature.data_type.bytes()
    } else {
        signature.senders(size).len()
    };
    signature.input_len(size).checked_mul(copies).filter(|&len| len <= MAX_PAYLOAD)
}

impl Network<'_> {
    /// Opens `call` on all ranks, and says whether that has finished it.
    pub(super) async fn open(
        &mut self,
        host: &mut Host<'_>,
        call: Call<'_>,
        reducer: Option<&Reducer>,
    ) -> Result<bool> {
        let (signature, rank, size) = (call.signature, self.local.rank, self.local.size);
        let (header, small) = (signature.header(), image_len(&signature, size));
        let (len, input_len) = small.map_or((0, 0), |len| (len, signature.input_len(size)));
        let senders = signature.senders(size);
        let place = |sender: usize| (sender - senders.start) * input_len;
        host.open(header, call.input.part(0..call.input.len().min(input_len))).await?;

        let leads = host.members()[0].rank == rank;
        if leads {
            let image = &mut self.envelopes.0[HEADER_LEN..][..len];
            if let Some(reducer) = reducer {
                let input_of = |member| host.payload(member, input_len);
                reducer.between(Form::Element, Form::Partial).fold(
                    host.members().len(),
                    input_of,
                    image.into(),
                    None,
                );
            } else {
                image.fill(0);
                for (index, member) in
                    host.members().iter().enumerate().filter(|(_, m)| senders.contains(&m.rank))
                {
                    Sink::from(&mut image[place(member.rank)..])
                        .write(host.payload(index, input_len));
                }
            }
            host.confirm_payloads().await;
            self.double(header, len, reducer).await?;
        }
        host.open(
            header,
            Span::from(&self.envelopes.0[HEADER_LEN..][..if leads { len } else { 0 }]),
        )
        .await?;
        if small.is_none() {
            return Ok(false);
        }

        let image = host.payload(0, len);
        match reducer.map(|reducer| reducer.between(Form::Partial, Form::Element)) {
            Some(finish) if signature.receives(rank) => {
                let block = if signature.collective.scatters() { rank } else { 0 };
                finish.convert(
                    image.block(block, signature.count * finish.source_size()),
                    call.output,
                );
            }
            Some(_) => {}
            None => deliver(&call, rank, size, |sender| image.part(place(sender)..len), None),
        }
        host.confirm_payloads().await;
        Ok(true)
    }

    /// Merges the leaders' images of `len` bytes.
    async fn double(
        &mut self,
        header: Header,
        len: usize,
        reducer: Option<&Reducer>,
    ) -> Result<()> {
        let (local, team) = (self.local, Team::Leaders(&self.topology, 0));
        let me = team.member_of(local.rank).expect("only leaders get here");
        let Envelopes(ours, theirs) = &mut *self.envelopes;
        ours[..HEADER_LEN].copy_from_slice(header.map(u64::to_le_bytes).as_flattened());
        for step in Schedule::Doubling.steps(me, team.len()) {
            let send =
                step.send.map(|to| (team.rank_of(to.peer), Span::from(&ours[..HEADER_LEN + len])));
            let receive = step
                .receive
                .as_ref()
                .map(|from| (team.rank_of(from.peer), Sink::from(&mut theirs[..])));
            local.exchange(TagClass::Opening, send, receive).await?;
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
