//! Contenders in C, from a shared library that was built against UCX's headers.
//!
//! Their loops are in C too, so that a call into a library costs what it costs a C program.
//! `bench/peers/contender.h` declares the interface. A contender that fails ends the process.
#![allow(unsafe_code)]

use std::ffi::{CString, c_char, c_void};
use std::path::Path;

use anyhow::{Context, Result};
use clap::ValueEnum;
use libloading::Library;

use crate::pair::{EXCHANGE_BYTES, Pair};
use crate::work::{Contender, IN_FLIGHT_BYTES, Test, Work};

#[repr(C)]
struct Setup {
    library: *const c_char,
    test: *const c_char,
    transport: *const c_char,
    rank: usize,
    exposed_bytes: usize,
}

#[repr(C, align(8))]
struct Addresses([u8; EXCHANGE_BYTES]);

#[derive(Clone, Copy)]
#[repr(C)]
struct Calls {
    open: unsafe extern "C" fn(&Setup, &mut Addresses, &mut *mut u8) -> *mut c_void,
    connect: unsafe extern "C" fn(*mut c_void, &Addresses),
    run: unsafe extern "C" fn(*mut c_void, Work, *mut u8, *mut u8),
    progress: unsafe extern "C" fn(*mut c_void),
}

pub(crate) struct Plugin {
    calls: Calls,
    state: *mut c_void,
    exposed: *mut u8,
}

impl Plugin {
    /// `words` is `[NAME=VALUE ...] SYMBOL[@LIBRARY]`. The variables hold while the contender starts.
    pub(crate) fn open(
        path: &Path,
        words: &str,
        test: Test,
        transport: &str,
        pair: &Pair,
    ) -> Result<Self> {
        let (words, library) = words.split_once('@').unwrap_or((words, ""));
        let symbol = words.split_whitespace().last().context("it has no name")?;
        let variables = words.split_whitespace().filter_map(|word| word.split_once('='));
        let test = test.to_possible_value().context("the test has no name")?;
        let (library, test) = (CString::new(library)?, CString::new(test.get_name())?);
        let transport = CString::new(transport)?;
        let setup = Setup {
            library: library.as_ptr(),
            test: test.as_ptr(),
            transport: transport.as_ptr(),
            rank: pair.rank,
            exposed_bytes: IN_FLIGHT_BYTES,
        };
        let (mut addresses, mut exposed) = (Addresses([0; EXCHANGE_BYTES]), std::ptr::null_mut());
        // SAFETY: the file is built from `bench/peers`, where the symbol is a `struct contender`, and
        // is never unloaded. The only other threads are those of earlier contenders, which wait for
        // events and do not read the environment.
        unsafe {
            variables.clone().for_each(|(name, value)| std::env::set_var(name, value));
            let plugin = Box::leak(Box::new(Library::new(path)?));
            let calls = **plugin.get::<*const Calls>(symbol.as_bytes())?;
            let state = (calls.open)(&setup, &mut addresses, &mut exposed);
            let theirs = pair.exchange(&addresses.0);
            addresses.0.copy_from_slice(&theirs);
            (calls.connect)(state, &addresses);
            variables.for_each(|(name, _)| std::env::remove_var(name));
            Ok(Self { calls, state, exposed })
        }
    }
}

impl Contender for Plugin {
    fn run(&mut self, work: Work, outbox: &mut [u8], inbox: &mut [u8]) -> Result<()> {
        assert!(work.window * work.stride <= outbox.len().min(inbox.len()));
        // SAFETY: the state is this contender's. It uses a window of each buffer, until it returns.
        unsafe { (self.calls.run)(self.state, work, outbox.as_mut_ptr(), inbox.as_mut_ptr()) };
        Ok(())
    }

    fn progress(&mut self) {
        // SAFETY: the state is this contender's.
        unsafe { (self.calls.progress)(self.state) }
    }

    fn exposed(&self) -> Option<*mut u8> {
        (!self.exposed.is_null()).then_some(self.exposed)
    }
}
