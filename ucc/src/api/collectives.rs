//! The collectives, send and receive. Counts come from the lengths of the buffers.

use std::ops::Range;

use super::operation::{Kind, Operands};
use super::{Communicator, Input, Operation, Output};
use crate::ReduceOp;
use crate::call::{Collective, Layout, Signature};

impl Communicator {
    /// Copies the root's `input` to every rank's `output`. The other ranks' input is ignored.
    #[inline]
    pub fn broadcast<T, I: Input<T>, O: Output<T>>(
        &self,
        input: I,
        output: O,
        root: usize,
    ) -> Operation<'_, (I, O)> {
        self.collective(Signature { root, ..Signature::of(Collective::Broadcast) }, input, output)
    }

    /// Reduces all ranks' `input` into the root's `output`. The other ranks' output is ignored.
    #[inline]
    pub fn reduce<T, I: Input<T>, O: Output<T>>(
        &self,
        input: I,
        output: O,
        op: ReduceOp,
        root: usize,
    ) -> Operation<'_, (I, O)> {
        self.collective(Signature { op, root, ..Signature::of(Collective::Reduce) }, input, output)
    }

    /// Reduces all ranks' `input` into every rank's `output`. All get the same bits.
    #[inline]
    pub fn all_reduce<T, I: Input<T>, O: Output<T>>(
        &self,
        input: I,
        output: O,
        op: ReduceOp,
    ) -> Operation<'_, (I, O)> {
        self.collective(Signature { op, ..Signature::of(Collective::AllReduce) }, input, output)
    }

    /// `input` has a block for each rank. Rank `r` gets the reduction of every rank's block `r`.
    #[inline]
    pub fn reduce_scatter<T, I: Input<T>, O: Output<T>>(
        &self,
        input: I,
        output: O,
        op: ReduceOp,
    ) -> Operation<'_, (I, O)> {
        self.collective(Signature { op, ..Signature::of(Collective::ReduceScatter) }, input, output)
    }

    /// Block `r` of the root's `output` gets the `input` of rank `r`. The other ranks' output is ignored.
    #[inline]
    pub fn gather<T, I: Input<T>, O: Output<T>>(
        &self,
        input: I,
        output: O,
        root: usize,
    ) -> Operation<'_, (I, O)> {
        self.collective(Signature { root, ..Signature::of(Collective::Gather) }, input, output)
    }

    /// Rank `r` gets block `r` of the root's `input`. The other ranks' input is ignored.
    #[inline]
    pub fn scatter<T, I: Input<T>, O: Output<T>>(
        &self,
        input: I,
        output: O,
        root: usize,
    ) -> Operation<'_, (I, O)> {
        self.collective(Signature { root, ..Signature::of(Collective::Scatter) }, input, output)
    }

    /// Block `r` of every rank's `output` gets the `input` of rank `r`.
    #[inline]
    pub fn all_gather<T, I: Input<T>, O: Output<T>>(
        &self,
        input: I,
        output: O,
    ) -> Operation<'_, (I, O)> {
        self.collective(Signature::of(Collective::AllGather), input, output)
    }

    /// Block `r` of the `input` of rank `s` goes to block `s` of the `output` of rank `r`. Not in place.
    #[inline]
    pub fn all_to_all<T, I: Input<T>, O: Output<T>>(
        &self,
        input: I,
        output: O,
    ) -> Operation<'_, (I, O)> {
        self.collective(Signature::of(Collective::AllToAll), input, output)
    }

    /// The elements `sent[r]` of `input` go to rank `r`, and what comes from it fills `received[r]`
    /// of `output`. Not in place.
    pub fn all_to_all_v<T, I: Input<T>, O: Output<T>>(
        &self,
        input: I,
        sent: &[Range<usize>],
        output: O,
        received: &[Range<usize>],
    ) -> Operation<'_, (I, O)> {
        let kind =
            Kind::AllToAllV(Box::new(Layout { input: sent.to_vec(), output: received.to_vec() }));
        Operation { kind, ..self.all_to_all(input, output) }
    }

    /// [`all_gather`](Self::all_gather), where rank `r` has `counts[r]` elements. The blocks lie back
    /// to back in `output`. All ranks pass the same counts.
    pub fn all_gather_v<T, I: Input<T>, O: Output<T>>(
        &self,
        input: I,
        output: O,
        counts: &[usize],
    ) -> Operation<'_, (I, O)> {
        let kind = Kind::Uneven(Signature::of(Collective::AllGatherV), counts.into());
        Operation { kind, ..self.all_gather(input, output) }
    }

    /// [`reduce_scatter`](Self::reduce_scatter), where rank `r` gets `counts[r]` elements. The blocks
    /// lie back to back in `input`. All ranks pass the same counts.
    pub fn reduce_scatter_v<T, I: Input<T>, O: Output<T>>(
        &self,
        input: I,
        output: O,
        counts: &[usize],
        op: ReduceOp,
    ) -> Operation<'_, (I, O)> {
        let signature = Signature { op, ..Signature::of(Collective::ReduceScatterV) };
        let kind = Kind::Uneven(signature, counts.into());
        Operation { kind, ..self.reduce_scatter(input, output, op) }
    }

    /// Ends once every rank has begun it.
    pub fn barrier(&self) -> Operation<'_, ()> {
        self.without_buffers(Collective::Barrier)
    }

    /// Sends `input` to rank `to`, whose next receive from this rank must have the same type and count.
    ///
    /// It may not end before that receive has begun. Put sends and receives that depend on each
    /// other, such as those to this rank itself, in one [`Group`](crate::Group), or use
    /// [`send_tagged`](Self::send_tagged).
    pub fn send<T, I: Input<T>>(&self, input: I, to: usize) -> Operation<'_, I> {
        Operation::new(self, Kind::Message(to), input, |input| (input.view(), None))
    }

    /// Fills `output` with the next [send](Self::send) of rank `from`. Dropping its request
    /// [loses no message](crate::Request#cancel-safety).
    pub fn recv<T, O: Output<T>>(&self, output: O, from: usize) -> Operation<'_, O> {
        let operands: fn(&mut O) -> Operands<'_> = |output| (None, Some(output.view_mut()));
        Operation {
            is_private_receive: |output| !output.is_shared(),
            ..Operation::new(self, Kind::Message(from), output, operands)
        }
    }

    pub(super) fn without_buffers(&self, collective: Collective) -> Operation<'_, ()> {
        Operation::new(self, Kind::Collective(Signature::of(collective)), (), |()| (None, None))
    }

    #[inline]
    fn collective<T, I: Input<T>, O: Output<T>>(
        &self,
        signature: Signature,
        input: I,
        output: O,
    ) -> Operation<'_, (I, O)> {
        Operation::new(self, Kind::Collective(signature), (input, output), |(input, output)| {
            (input.view(), Some(output.view_mut()))
        })
    }
}
