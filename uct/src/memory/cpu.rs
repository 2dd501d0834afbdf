//! The kinds of processor whose caches call for different ways of moving data.

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Cpu {
    AmdBeforeZen5,
    #[cfg_attr(not(target_arch = "x86_64"), allow(dead_code))]
    AmdFromZen5,
    Other,
}

impl Cpu {
    #[cfg(target_arch = "x86_64")]
    pub(crate) fn here() -> Self {
        use std::arch::x86_64::__cpuid;
        use std::sync::LazyLock;

        const ZEN_5: u32 = 0x1A;
        // Cached, since CPUID traps to the hypervisor.
        static CPU: LazyLock<Cpu> = LazyLock::new(|| {
            let signature = __cpuid(1).eax;
            match (signature >> 8 & 0xF) + (signature >> 20 & 0xFF) {
                _ if __cpuid(0).ebx.to_le_bytes() != *b"Auth" => Cpu::Other,
                ..ZEN_5 => Cpu::AmdBeforeZen5,
                _ => Cpu::AmdFromZen5,
            }
        });
        *CPU
    }

    #[cfg(not(target_arch = "x86_64"))]
    pub(crate) fn here() -> Self {
        Self::Other
    }
}
