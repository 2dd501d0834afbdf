//! The ids of the core's objects.

use rucx_ucs::table::Id;

macro_rules! ids {
    ($($(#[$doc:meta])* $name:ident;)*) => {$(
        $(#[$doc])*
        ///
        /// An id is never reused, and one that is out of date is harmless.
        #[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, PartialOrd, Ord)]
        pub struct $name(pub(crate) Id);

        impl $name {
            /// Names nothing.
            pub const NONE: Self = Self::from_bits(0);

            /// A small number that no other live id of this type has, for side tables.
            #[inline]
            pub const fn index(self) -> usize {
                self.0.index()
            }

            /// The id as a number, which is zero only for `NONE`.
            #[inline]
            pub const fn to_bits(self) -> u64 {
                self.0.to_bits()
            }

            /// The id with this number.
            #[inline]
            pub const fn from_bits(bits: u64) -> Self {
                Self(Id::from_bits(bits))
            }
        }

        impl Default for $name {
            fn default() -> Self {
                Self::NONE
            }
        }
    )*};
}

ids! {
    /// Names an endpoint of a worker.
    EndpointId;
    /// Names an operation whose outcome has not been taken.
    RequestId;
    /// Names a message that the worker holds.
    MessageId;
    /// Names a listener of a worker.
    ListenerId;
}
