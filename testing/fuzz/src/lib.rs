//! Fuzz targets for everything that rucx reads from a peer or from a person.
//!
//! ```sh
//! cargo install cargo-fuzz
//! RUSTC_BOOTSTRAP=1 cargo fuzz run --fuzz-dir testing/fuzz ucp -- -max_total_time=60 -malloc_limit_mb=64
//! ```
//!
//! A target is a function of some bytes, and a panic is a finding. Those that need a crate's
//! private parts are in that crate's `fuzzing.rs` files, which exist only with `--cfg fuzzing`.
//! No target sends anything to an address, or looks up a name, that comes from its input.

#[cfg(fuzzing)]
mod formats;
#[cfg(fuzzing)]
mod text;

/// Makes the program of the target `$name`. Outside `cargo fuzz`, it only says how to run it.
#[macro_export]
macro_rules! program {
    ($name:ident) => {
        #[cfg(fuzzing)]
        libfuzzer_sys::fuzz_target!(|input: &[u8]| $crate::$name(input));

        #[cfg(not(fuzzing))]
        fn main() -> Result<(), &'static str> {
            Err(concat!(
                "this is a fuzz target: cargo fuzz run --fuzz-dir testing/fuzz ",
                stringify!($name)
            ))
        }
    };
}

/// Exports each target, and makes a test that gives it random inputs, so that it keeps working.
macro_rules! targets {
    ($($name:ident = $function:path;)*) => {$(
        #[cfg(fuzzing)]
        pub use $function as $name;

        #[cfg(all(test, fuzzing))]
        mod $name {
            #[test]
            fn survives_random_inputs() {
                rucx_testkit::for_seeds(100, |rng| {
                    let input: Vec<u8> = (0..rng.usize(..400)).map(|_| rng.u8(..)).collect();
                    crate::$name(&input);
                });
            }
        }
    )*};
}

targets! {
    settings = text::settings;
    addresses = formats::addresses;
    keys = formats::keys;
    bootstrap = rucx_ucs::fuzzing::bootstrap;
    handshake = rucx_uct::fuzzing::handshake;
    shm = rucx_uct::fuzzing::ring;
    tcp = rucx_uct::fuzzing::tcp;
    ud = rucx_uct::fuzzing::datagrams;
    verbs = rucx_uct::fuzzing::greetings;
    ucp = rucx_ucp::raw::fuzzing::messages;
    ucc = rucx_ucc::fuzz_collectives;
    xfer = rucx_xfer::fuzzing::engine;
}

/// The stage `sanitizer` runs this first, and goes on only if the sanitizer reports it.
#[cfg(all(test, fuzzing))]
#[test]
#[ignore = "it writes to freed memory"]
#[allow(unsafe_code)]
fn canary() {
    use rucx_uct::{MemoryKind, SpanMut};

    let mut buffer = vec![0_u8; 8];
    let freed = buffer.as_mut_ptr();
    drop(buffer);
    // SAFETY: none; this is a deliberate use after free. A copy this short is inline assembly,
    // which the sanitizer is most likely to miss.
    let mut destination = unsafe { SpanMut::from_raw_parts(freed, 8, MemoryKind::Host) };
    destination.copy_from(b"too late".into()).unwrap();
}
