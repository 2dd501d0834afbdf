//! The public types. They are a thin layer over the [sequencer](crate::engine::Sequencer).

mod allocation;
mod array;
mod buffer;
mod builder;
mod collectives;
mod communicator;
mod group;
mod operation;
mod regroup;
mod request;
mod shape;
mod tagged;
mod window;

pub use self::allocation::Staging;
pub use self::array::Array;
pub use self::buffer::{Dynamic, InPlace, Input, Output, View, ViewMut};
pub use self::builder::Builder;
pub use self::communicator::Communicator;
pub use self::group::Group;
pub use self::operation::Operation;
pub use self::request::Request;
pub use self::window::Window;
