//! Tagged sends and receives, which stand outside the order of issue.

use super::operation::Kind;
use super::{Communicator, Input, Operation, Output};
use crate::Received;

impl Communicator {
    /// Sends `input` to a [tagged receive](Self::recv_tagged) of rank `to`, which may be this one.
    ///
    /// It begins at once: it neither waits for earlier operations nor holds up later ones, unless it
    /// is on a CUDA stream. It may not end before its receive has begun. Messages with the same sender
    /// and tag match in order.
    ///
    /// If `to` has left the communicator in good order, only this operation fails.
    pub fn send_tagged<T, I: Input<T>>(&self, input: I, to: usize, tag: u64) -> Operation<'_, I> {
        Operation { kind: Kind::Tagged(Some(to), tag), ..self.send(input, to) }
    }

    /// Receives the oldest message with `tag` from rank `from`, or from any rank if that is `None`.
    ///
    /// Like [`send_tagged`](Self::send_tagged), it begins at once. The message may be shorter than
    /// `output`. One that is longer or of another type fails the communicator. If every rank that it
    /// could come from, other than this one, has left in good order, only this operation fails.
    ///
    /// ```
    /// # use std::time::Duration;
    /// # use rucx_ucc::{Builder, Context};
    /// # let patience = Duration::from_secs(60);
    /// let ranks = Builder::new(&Context::from_env()?).all_in_process(2, patience)?;
    /// let receive = ranks[0].recv_tagged(vec![0_u8; 16], None, 7).start();
    /// ranks[1].send_tagged(b"hello", 0, 7).wait(patience)?;
    /// let (received, bytes) = receive.wait(patience);
    /// let received = received?;
    /// assert_eq!((received.rank, &bytes[..received.count]), (1, &b"hello"[..]));
    /// # Ok::<(), rucx_ucc::Error>(())
    /// ```
    pub fn recv_tagged<T, O: Output<T>>(
        &self,
        output: O,
        from: impl Into<Option<usize>>,
        tag: u64,
    ) -> Operation<'_, O, Received> {
        let Operation { communicator, buffers, operands, is_private_receive, stream, .. } =
            self.recv(output, self.rank());
        Operation {
            communicator,
            kind: Kind::Tagged(from.into(), tag),
            buffers,
            operands,
            is_private_receive,
            stream,
            result: |received| received.expect("a receive that has succeeded has matched"),
        }
    }
}
