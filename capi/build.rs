//! Names the library as UCX names its own, so that the loader takes it in that one's place.

fn main() {
    println!("cargo::rerun-if-changed=build.rs");
    println!("cargo::rustc-cdylib-link-arg=-Wl,-soname,libucp.so.0");
    // A context's thread may still be running our code when a plug-in that needs us is unloaded.
    println!("cargo::rustc-cdylib-link-arg=-Wl,-z,nodelete");
}
