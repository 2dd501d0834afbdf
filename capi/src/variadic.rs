//! Defining a C function like `printf`, which stable Rust cannot do by itself.
//!
//! A naked function saves the argument registers, and a `va_list` is then made as the platform's ABI
//! lays it out. The function must have six named parameters, all integers or pointers, of which the
//! last is the format.

use std::ffi::{CStr, CString, c_char, c_int, c_void};
use std::ptr;

pub(crate) use self::abi::{Arguments, forward_to};

unsafe extern "C" {
    /// On both architectures, a `va_list` is passed by its address.
    fn vasprintf(text: *mut *mut c_char, format: *const c_char, list: *mut abi::List) -> c_int;
}

impl Arguments {
    /// The upper half of a 32-bit argument is unspecified.
    pub(crate) unsafe fn first_six(this: *const Self) -> [*const c_void; 6] {
        (&raw const (*this).integers).cast::<[*const c_void; 6]>().read()
    }

    /// What `printf` makes of the sixth argument and those after it.
    pub(crate) unsafe fn format_after_six(this: *const Self) -> CString {
        let (format, mut text) = (Self::first_six(this)[5].cast(), ptr::null_mut());
        if vasprintf(&mut text, format, &mut abi::List::after_six(this)) < 0 {
            return CStr::from_ptr(format).into();
        }
        let copy = CStr::from_ptr(text).into();
        libc::free(text.cast());
        copy
    }
}

/// The System V ABI for AMD64, section 3.5.7.
#[cfg(target_arch = "x86_64")]
mod abi {
    use std::ffi::c_void;

    /// The argument registers, and where the other arguments start.
    #[repr(C)]
    pub(crate) struct Arguments {
        pub(super) integers: [*const c_void; 6],
        vectors: [u128; 8],
        stack: *const c_void,
    }

    #[repr(C)]
    pub(super) struct List {
        gp_offset: u32,
        fp_offset: u32,
        overflow_arg_area: *const c_void,
        reg_save_area: *const c_void,
    }

    impl List {
        pub(super) unsafe fn after_six(arguments: *const Arguments) -> Self {
            let (overflow_arg_area, reg_save_area) = ((*arguments).stack, arguments.cast());
            Self { gp_offset: 48, fp_offset: 48, overflow_arg_area, reg_save_area }
        }
    }

    /// The body of a naked function that passes its [`Arguments`] to `$function`.
    macro_rules! forward_to {
        ($function:path) => {
            std::arch::naked_asm!(
                ".cfi_startproc",
                "sub rsp, 200",
                ".cfi_adjust_cfa_offset 200",
                "mov [rsp], rdi; mov [rsp + 8], rsi; mov [rsp + 16], rdx",
                "mov [rsp + 24], rcx; mov [rsp + 32], r8; mov [rsp + 40], r9",
                "movaps [rsp + 48], xmm0; movaps [rsp + 64], xmm1",
                "movaps [rsp + 80], xmm2; movaps [rsp + 96], xmm3",
                "movaps [rsp + 112], xmm4; movaps [rsp + 128], xmm5",
                "movaps [rsp + 144], xmm6; movaps [rsp + 160], xmm7",
                "lea rax, [rsp + 208]; mov [rsp + 176], rax",
                "mov rdi, rsp",
                "call {}",
                "add rsp, 200",
                ".cfi_adjust_cfa_offset -200",
                "ret",
                ".cfi_endproc",
                sym $function,
            )
        };
    }
    pub(crate) use forward_to;
}

/// The Procedure Call Standard for the Arm 64-bit Architecture, "Variable argument lists".
#[cfg(target_arch = "aarch64")]
mod abi {
    use std::ffi::c_void;

    /// The argument registers, and where the other arguments start.
    #[repr(C)]
    pub(crate) struct Arguments {
        pub(super) integers: [*const c_void; 8],
        vectors: [u128; 8],
        stack: *const c_void,
    }

    #[repr(C)]
    pub(super) struct List {
        stack: *const c_void,
        gr_top: *const c_void,
        vr_top: *const c_void,
        gr_offs: i32,
        vr_offs: i32,
    }

    impl List {
        pub(super) unsafe fn after_six(arguments: *const Arguments) -> Self {
            let gr_top = (&raw const (*arguments).integers).add(1).cast();
            let vr_top = (&raw const (*arguments).vectors).add(1).cast();
            Self { stack: (*arguments).stack, gr_top, vr_top, gr_offs: -16, vr_offs: -128 }
        }
    }

    /// The body of a naked function that passes its [`Arguments`] to `$function`.
    macro_rules! forward_to {
        ($function:path) => {
            std::arch::naked_asm!(
                ".cfi_startproc",
                "stp x29, x30, [sp, #-224]!",
                ".cfi_def_cfa_offset 224; .cfi_offset x29, -224; .cfi_offset x30, -216",
                "mov x29, sp",
                "stp x0, x1, [sp, #16]; stp x2, x3, [sp, #32]",
                "stp x4, x5, [sp, #48]; stp x6, x7, [sp, #64]",
                "stp q0, q1, [sp, #80]; stp q2, q3, [sp, #112]",
                "stp q4, q5, [sp, #144]; stp q6, q7, [sp, #176]",
                "add x0, sp, #224; str x0, [sp, #208]",
                "add x0, sp, #16",
                "bl {}",
                "ldp x29, x30, [sp], #224",
                ".cfi_def_cfa_offset 0; .cfi_restore x29; .cfi_restore x30",
                "ret",
                ".cfi_endproc",
                sym $function,
            )
        };
    }
    pub(crate) use forward_to;
}

#[cfg(test)]
mod tests {
    use super::*;

    type Format = unsafe extern "C" fn(*mut CString, u64, u64, u64, u64, *const c_char, ...);

    #[unsafe(naked)]
    unsafe extern "C" fn format() {
        forward_to!(store)
    }

    unsafe extern "C" fn store(arguments: *const Arguments) {
        let place = Arguments::first_six(arguments)[0].cast::<CString>().cast_mut();
        *place = Arguments::format_after_six(arguments);
    }

    #[test]
    fn arguments_in_registers_and_on_the_stack_arrive_in_order() {
        let mut text = CString::default();
        let pattern = c"%s %g %d %g %g %g %g %ld %g %g %g %g %s %g".as_ptr();
        // SAFETY: the arguments are as the pattern says.
        unsafe {
            std::mem::transmute::<unsafe extern "C" fn(), Format>(format)(
                &mut text,
                0,
                0,
                0,
                0,
                pattern,
                c"a".as_ptr(),
                0.5,
                -1,
                1.0,
                2.0,
                3.0,
                4.0,
                1_i64 << 40,
                5.0,
                6.0,
                7.0,
                8.0,
                c"z".as_ptr(),
                9.0,
            );
        }
        assert_eq!(text, c"a 0.5 -1 1 2 3 4 1099511627776 5 6 7 8 z 9");
    }
}
