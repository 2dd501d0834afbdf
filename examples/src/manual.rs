//! The pages of the manual, so that the doc tests compile and run their Rust.

macro_rules! pages {
    ($($name:ident $path:literal)*) => {$(
        #[doc = include_str!(concat!("../../", $path))]
        struct $name;
    )*};
}

pages! {
    Readme "README.md"
    Collectives "docs/collectives.md"
    Gpu "docs/gpu.md"
    Guide "docs/guide.md"
    Indexer "docs/indexer.md"
    TransferEngine "docs/transfer-engine.md"
    Transports "docs/transports.md"
    Troubleshooting "docs/troubleshooting.md"
}
