//! Finds the functions of libibverbs: in the library opened at run time, or through the linker.

use std::fmt;

use libloading::os::unix::{Library, RTLD_NOW};

const FILE_NAME: &str = "libibverbs.so.1";

/// Why libibverbs cannot be used.
#[derive(Clone, Debug)]
pub struct LoadError(String);

impl fmt::Display for LoadError {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.0)
    }
}

impl std::error::Error for LoadError {}

/// The address of a function. For a versioned symbol this is the default version, which is the one
/// that the header describes.
pub(crate) fn address(library: &Library, name: &str) -> Option<*const ()> {
    // SAFETY: the symbol is only taken as an address.
    unsafe { library.get::<*const ()>(name.as_bytes()) }.ok().map(|symbol| *symbol)
}

/// A function that only later releases of libibverbs have, if the library is loaded and has it.
pub(crate) fn optional_symbol(name: &str) -> Option<*const ()> {
    // SAFETY: `RTLD_NOLOAD` runs no initialiser, and the library stays loaded when this handle closes.
    let library = unsafe { Library::open(Some(FILE_NAME), RTLD_NOW | libc::RTLD_NOLOAD) }.ok()?;
    address(&library, name)
}

#[cfg(not(feature = "link"))]
pub(crate) use run_time::Verbs;

#[cfg(not(feature = "link"))]
mod run_time {
    use std::mem::ManuallyDrop;

    use super::{FILE_NAME, Library, LoadError, RTLD_NOW, address};

    /// libibverbs, open. It is never closed, because its providers keep pointers into it.
    pub(crate) struct Verbs(ManuallyDrop<Library>);

    impl Verbs {
        pub(crate) fn open() -> Result<Self, LoadError> {
            Self::open_file(FILE_NAME)
        }

        fn open_file(name: &str) -> Result<Self, LoadError> {
            // SAFETY: the library's initialisers have no preconditions.
            let library = unsafe { Library::open(Some(name), RTLD_NOW) }.map_err(|reason| {
                LoadError(format!(
                    "cannot load libibverbs ({reason}); install rdma-core (on Debian, \
                     libibverbs1 and ibverbs-providers)"
                ))
            })?;
            Ok(Self(ManuallyDrop::new(library)))
        }

        pub(crate) fn symbol(&self, name: &str) -> Result<*const (), LoadError> {
            address(&self.0, name).ok_or_else(|| {
                LoadError(format!("libibverbs lacks {name}; install rdma-core 32 or later"))
            })
        }
    }

    #[cfg(test)]
    mod tests {
        use super::*;

        #[test]
        fn a_missing_library_or_symbol_is_named_with_the_remedy() {
            let error = Verbs::open_file("libibverbs.so.0.absent").err().unwrap().to_string();
            assert!(error.contains("libibverbs.so.0.absent") && error.contains("install"));

            let other = Verbs::open_file("libc.so.6").unwrap();
            assert_eq!(other.symbol("getpid").unwrap(), libc::getpid as *const ());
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
            let library = library::Verbs::open()?;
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
