//! The transports, and the contract between each of them and the core.
//!
//! To add one: a folder here, a line in `COMPONENTS`, and a line in `backends!`.

mod contract;
#[cfg(fuzzing)]
pub(crate) mod fuzzing;
mod ib;
mod loopback;
mod per_endpoint;
mod rc;
mod shm;
mod tcp;
mod ud;

pub(crate) use contract::{
    Arrival, Component, Domain, Events, Next, Opened, Pieces, Quick, Remote, Report, Setup,
    Transport, unsupported,
};
pub(crate) use per_endpoint::PerEndpoint;

pub(crate) const COMPONENTS: &[Component] = &[
    Component { transports: &["self"], discover: loopback::discover },
    Component { transports: &["shm"], discover: shm::discover },
    Component { transports: &["tcp"], discover: tcp::discover },
    Component {
        transports: &["rc", "ud"],
        discover: |services| ib::discover(services, &[("rc", rc::open), ("ud", ud::open)]),
    },
];

macro_rules! backends {
    ($d:tt $($variant:ident($transport:ty),)*) => {
        /// An open interface of any transport. An enum, so that short sends inline.
        pub(crate) enum Backend {
            $($variant(Box<$transport>),)*
        }

        /// Evaluates `body` with `name` bound to the backend's own type.
        macro_rules! dispatch {
            ($d backend:expr, $d name:ident => $d body:expr) => {
                match $d backend {
                    $($crate::transport::Backend::$variant($d name) => $d body,)*
                }
            };
        }
        pub(crate) use dispatch;
    };
}

backends! { $
    Loopback(loopback::Loopback),
    Shm(shm::Shm),
    Tcp(tcp::Tcp),
    Rc(rc::Rc),
    Ud(ud::Ud),
}

impl Backend {
    /// The transport behind a table of functions, for all that is not worth inlining.
    pub(crate) fn get(&mut self) -> &mut dyn Transport {
        dispatch!(self, transport => &mut **transport)
    }
}
