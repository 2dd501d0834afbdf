//! Runs user code in places where a panic must not unwind further.

use std::panic::{AssertUnwindSafe, catch_unwind};

/// What `action` returns, or `None` if it panics. The panic's hook has reported it by then.
#[inline]
pub fn contain<T>(action: impl FnOnce() -> T) -> Option<T> {
    catch_unwind(AssertUnwindSafe(action)).map_err(discard).ok()
}

/// Drops a panic's payload, whose destructor is user code and may panic too.
#[cold]
fn discard(payload: Box<dyn std::any::Any + Send>) {
    std::mem::forget(catch_unwind(AssertUnwindSafe(|| drop(payload))));
}

#[cfg(test)]
mod tests {
    use std::panic::panic_any;

    use super::contain;

    struct Bomb;

    impl Drop for Bomb {
        fn drop(&mut self) {
            panic_any(Bomb)
        }
    }

    #[test]
    fn neither_a_panic_nor_its_payload_gets_out() {
        assert_eq!(contain(|| 7), Some(7));
        assert_eq!(contain(|| -> u8 { panic_any(Bomb) }), None);
    }
}
