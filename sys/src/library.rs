//! Finds the functions of libibverbs: in the library opened at run time, or through the linker.

use std::fmt;

/// Why libibverbs cannot be used.
#[derive(Clone, Debug)]
pub struct LoadError(String);

impl fmt::Display for LoadError {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.0)
    }
}

impl std::error::Error for LoadError {}

/// A function that only later releases of libibverbs have, if the library is loaded and has it.
pub(crate) fn optional_symbol(name: &std::ffi::CStr) -> Option<*const ()> {
    // SAFETY: both names are C strings, and the library stays loaded after this handle is closed.
    unsafe {
        let handle = libc::dlopen(c"libibverbs.so.1".as_ptr(), libc::RTLD_NOW | libc::RTLD_NOLOAD);
        let address = libc::dlsym(std::ptr::NonNull::new(handle)?.as_ptr(), name.as_ptr());
        libc::dlclose(handle);
        (!address.is_null()).then_some(address.cast_const().cast())
    }
}

#[cfg(not(feature = "link"))]
pub(crate) use run_time::Library;

#[cfg(not(feature = "link"))]
mod run_time {
    use std::ffi::{CStr, CString, c_void};

    use super::LoadError;

    /// An open library. It is never closed, because its providers keep pointers into it.
    pub(crate) struct Library(*mut c_void);

    impl Library {
        pub(crate) fn open(name: &CStr) -> Result<Self, LoadError> {
            // SAFETY: `name` is a C string.
            let handle = unsafe { libc::dlopen(name.as_ptr(), libc::RTLD_NOW) };
            if handle.is_null() {
                // SAFETY: after a failure, `dlerror` gives this thread's message.
                let reason = unsafe { CStr::from_ptr(libc::dlerror()) }.to_string_lossy();
                return Err(LoadError(format!(
                    "cannot load libibverbs ({reason}); install rdma-core (on Debian, \
                     libibverbs1 and ibverbs-providers)"
                )));
            }
            Ok(Self(handle))
        }

        /// The default version of a symbol, which is the one that the header describes.
        pub(crate) fn symbol(&self, name: &str) -> Result<*const (), LoadError> {
            let symbol = CString::new(name).expect("an identifier has no NUL");
            // SAFETY: the library is open and `symbol` is a C string.
            let address = unsafe { libc::dlsym(self.0, symbol.as_ptr()) };
            if address.is_null() {
                return Err(LoadError(format!(
                    "libibverbs lacks {name}; install rdma-core 32 or later"
                )));
            }
            Ok(address.cast_const().cast())
        }
    }

    #[cfg(test)]
    mod tests {
        use super::*;

        #[test]
        fn a_missing_library_or_symbol_is_named_with_the_remedy() {
            let error = Library::open(c"libibverbs.so.0.absent").err().unwrap().to_string();
            assert!(error.contains("libibverbs.so.0.absent") && error.contains("install"));

            let other = Library::open(c"libc.so.6").unwrap();
            let error = other.symbol("ibv_alloc_pd").unwrap_err().to_string();
            assert!(error.contains("ibv_alloc_pd") && error.contains("rdma-core 32"));
        }
    }
}

/// Defines `load`, and for each signature a function that calls the library's.
macro_rules! functions {
    ($(fn $name:ident($($argument:ident: $type:ty),*) -> $result:ty;)*) => {
        struct Table {
            $($name: unsafe extern "C" fn($($type),*) -> $result,)*
        }

        // Fails to compile if a signature is not the header's. Nothing is linked.
        const _: Table = Table { $($name: bindings::$name,)* };

        fn resolve() -> Result<Table, LoadError> {
            #[cfg(not(feature = "link"))]
            let library = library::Library::open(c"libibverbs.so.1")?;
            Ok(Table {
                $($name: {
                    #[cfg(not(feature = "link"))]
                    let address = library.symbol(stringify!($name))?;
                    #[cfg(feature = "link")]
                    let address = ibverbs_sys::$name as *const ();
                    // SAFETY: the symbol is the function that the header declares with this type.
                    unsafe {
                        std::mem::transmute::<*const (), unsafe extern "C" fn($($type),*) -> $result>(
                            address,
                        )
                    }
                },)*
            })
        }

        fn table() -> Result<&'static Table, &'static LoadError> {
            static TABLE: std::sync::OnceLock<Result<Table, LoadError>> = std::sync::OnceLock::new();
            TABLE.get_or_init(resolve).as_ref()
        }

        /// Loads libibverbs, once. The other functions panic where this fails.
        pub fn load() -> Result<(), &'static LoadError> {
            table().map(drop)
        }

        $(
            #[doc = concat!("Calls `", stringify!($name), "`.")]
            ///
            /// # Safety
            ///
            /// The arguments must be what the function's man page asks for.
            pub unsafe fn $name($($argument: $type),*) -> $result {
                let table = table().unwrap_or_else(|error| panic!("{error}"));
                // SAFETY: the caller keeps the function's contract.
                unsafe { (table.$name)($($argument),*) }
            }
        )*
    };
}
