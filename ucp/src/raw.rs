//! The worker's core, for layers that embed it: ids instead of handles, pointers instead of borrows.
//!
//! A [`Core`] is `Send`, never blocks on a peer, and calls no code of its user's but a [`Packer`].
//! Posting an operation fails, [finishes it](Posted::Done) with no request at all, or yields a
//! [`RequestId`]. The outcome of a request is [taken](Core::take) once. To hear of it, [watch] the
//! request with a token, such as the address of the caller's own request object. Then, after
//! [`Core::progress`] and with nothing borrowed, run callbacks from [`Core::next_event`].
//!
//! [watch]: Core::watch
//!
//! # Safety
//!
//! Every call that takes a [`Data`] is `unsafe` for one reason. The memory must stay valid until the
//! operation has completed or the core is dropped: unchanged if it is read, and writable and
//! otherwise unused if it is written. [`Core::abandon`] completes any operation at once.
//!
//! ```
//! use rucx_ucp::raw::{Core, Data, Event, Posted, SendMode};
//!
//! let mut core = Core::new(&rucx_ucp::Context::from_env()?, &Default::default())?;
//! let endpoint = core.connect(&core.address().clone(), &Default::default())?;
//! let mut buffer = [0_u8; 5];
//! // SAFETY: both buffers outlive their operations, and nothing else uses them.
//! let (receive, send) = unsafe {
//!     let receive = core.tag_recv(7.into(), Data::host(buffer.as_mut_ptr(), 5))?;
//!     (receive, core.tag_send(endpoint, 7, Data::host(b"hello".as_ptr(), 5), SendMode::Auto)?)
//! };
//! if let Posted::Pending(request) = send {
//!     core.detach(request);
//! }
//! let Posted::Pending(request) = receive else { unreachable!("nothing had been sent") };
//! core.watch(request, 42);
//! while !matches!(core.next_event(), Some(Event::Completed { token: 42, .. })) {
//!     core.progress();
//! }
//! assert_eq!(core.take(request).unwrap().into_result()?, (7, 5));
//! assert_eq!(&buffer, b"hello");
//! # Ok::<(), rucx_ucp::Error>(())
//! ```

pub use rucx_uct::{Packer, Sleep};

pub use crate::am::header::{ActiveHeader, MAX_HEADER};
pub use crate::am::in_place::InPlace;
pub use crate::buffer::data::Data;
pub use crate::buffer::pieces::Extent;
pub use crate::descriptor::record::MessageInfo;
pub use crate::descriptor::requeue::Requeued;
pub use crate::eager::mode::SendMode;
pub use crate::ids::{EndpointId, ListenerId, MessageId, RequestId};
pub use crate::request::completion::Completion;
pub use crate::request::outcome::{Outcome, Posted};
pub use crate::request::receipt::Receipt;
pub use crate::rma::arguments::{Atomic, Place, PutOptions};
pub use crate::stream::state::Fill;
pub use crate::tag::selector::Selector;
pub use crate::wireup::connection_request::ConnectionRequest;
pub use crate::worker::event::Event;
#[cfg(fuzzing)]
pub use crate::worker::fuzzing;
pub use crate::worker::state::Core;
