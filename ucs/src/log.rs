//! The macro through which every layer logs.

/// `tracing`'s macro for `$level`, except that a subscriber that panics only loses its event.
///
/// Events are logged in the middle of operations. Unwinding from there would free a buffer that the
/// worker still has, or end the thread that watches peers. The caller must depend on `tracing`.
#[macro_export]
macro_rules! log {
    ($level:ident, $($event:tt)*) => {{
        $crate::unwind::contain(|| ::tracing::$level!($($event)*));
    }};
}
