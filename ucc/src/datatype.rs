//! Element types and reduction operations.
#![allow(unsafe_code)]

use std::fmt;

use half::{bf16, f16};
use rucx_ucp::{Plain, Scalar};

mod sealed {
    pub trait Sealed {}
}

/// A number that collectives carry. Every bit pattern is a valid one.
pub trait Element: sealed::Sealed + Scalar + Default + fmt::Debug {
    /// This type's name at run time.
    const DATA_TYPE: DataType;
}

/// A truth value in one byte. Unlike a `bool` it may hold any byte, and all but zero are true.
#[derive(Clone, Copy, Debug, Default)]
#[repr(transparent)]
pub struct Bool(u8);

impl From<bool> for Bool {
    fn from(value: bool) -> Self {
        Self(value.into())
    }
}

impl From<Bool> for bool {
    fn from(value: Bool) -> Self {
        value.0 != 0
    }
}

impl PartialEq for Bool {
    fn eq(&self, other: &Self) -> bool {
        bool::from(*self) == bool::from(*other)
    }
}

impl Eq for Bool {}

// SAFETY: it is a byte, which may hold any value.
unsafe impl Plain for Bool {}
impl Scalar for Bool {}

/// A complex number, laid out as in C, NumPy and PyTorch.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
#[repr(C)]
pub struct Complex<T> {
    /// The real part.
    pub re: T,
    /// The imaginary part.
    pub im: T,
}

// SAFETY: two fields of one type leave no padding.
unsafe impl<T: Plain> Plain for Complex<T> {}
impl<T: Scalar> Scalar for Complex<T> {}

macro_rules! data_types {
    ($($variant:ident = $type:ty),*) => {
        /// An [`Element`] type, as a value.
        #[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
        #[non_exhaustive]
        pub enum DataType {
            $(#[doc = concat!("`", stringify!($type), "`.")] $variant),*
        }

        impl DataType {
            /// Every type.
            pub const ALL: &[Self] = &[$(Self::$variant),*];

            /// The bytes in one element.
            #[inline]
            pub const fn bytes(self) -> usize {
                match self {
                    $(Self::$variant => size_of::<$type>()),*
                }
            }
        }

        impl fmt::Display for DataType {
            fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
                f.write_str(match self {
                    $(Self::$variant => stringify!($type)),*
                })
            }
        }

        $(
            impl sealed::Sealed for $type {}
            impl Element for $type {
                const DATA_TYPE: DataType = DataType::$variant;
            }
        )*
    };
}

data_types!(
    I8 = i8,
    U8 = u8,
    I32 = i32,
    U32 = u32,
    I64 = i64,
    U64 = u64,
    F16 = f16,
    Bf16 = bf16,
    F32 = f32,
    F64 = f64,
    I16 = i16,
    U16 = u16,
    Bool = Bool,
    ComplexF16 = Complex<f16>,
    ComplexF32 = Complex<f32>,
    ComplexF64 = Complex<f64>
);

impl DataType {
    /// The type in which partial results accumulate and travel.
    #[inline]
    pub(crate) fn partial(self) -> Self {
        match self {
            Self::F16 | Self::Bf16 => Self::F32,
            Self::ComplexF16 => Self::ComplexF32,
            _ => self,
        }
    }

    #[inline]
    fn is_float(self) -> bool {
        matches!(self, Self::F16 | Self::Bf16 | Self::F32 | Self::F64)
    }

    #[inline]
    fn is_complex(self) -> bool {
        matches!(self, Self::ComplexF16 | Self::ComplexF32 | Self::ComplexF64)
    }
}

/// How a reduction combines the ranks' elements.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum ReduceOp {
    /// The sum. Integers wrap. For [`Bool`], whether any is true.
    Sum,
    /// The product. Integers wrap. For [`Bool`], whether all are true.
    Product,
    /// The greatest. NaN loses against any number.
    Max,
    /// The least. NaN loses against any number.
    Min,
    /// The sum, divided by the number of ranks. Integers wrap first, and then round towards zero.
    Average,
    /// The greatest, or NaN if any rank has one, as with `torch.maximum`.
    Maximum,
    /// The least, or NaN if any rank has one, as with `torch.minimum`.
    Minimum,
    /// The bits that all ranks have set.
    BitAnd,
    /// The bits that any rank has set.
    BitOr,
    /// The bits that an odd number of ranks have set.
    BitXor,
}

impl ReduceOp {
    /// Every operation.
    pub const ALL: &[Self] = &[
        Self::Sum,
        Self::Product,
        Self::Max,
        Self::Min,
        Self::Average,
        Self::Maximum,
        Self::Minimum,
        Self::BitAnd,
        Self::BitOr,
        Self::BitXor,
    ];

    /// Whether it can reduce elements of `data_type`. Complex numbers have only sums and averages,
    /// [`Bool`] has no average, and floats have no bitwise operations.
    #[inline]
    pub fn supports(self, data_type: DataType) -> bool {
        match self {
            Self::Sum => true,
            Self::Average => data_type != DataType::Bool,
            Self::BitAnd | Self::BitOr | Self::BitXor => {
                !data_type.is_float() && !data_type.is_complex()
            }
            _ => !data_type.is_complex(),
        }
    }

    /// The type and the operation of the kernel that reduces `data_type`. An element is a whole
    /// number of that type's values, and the kernels need no other combinations.
    #[inline]
    pub(crate) fn kernel_for(self, data_type: DataType) -> (DataType, Self) {
        match (data_type, self) {
            (DataType::ComplexF16, _) => (DataType::F16, self),
            (DataType::ComplexF32, _) => (DataType::F32, self),
            (DataType::ComplexF64, _) => (DataType::F64, self),
            _ if data_type.is_float() => (data_type, self),
            (_, Self::BitAnd | Self::BitOr | Self::BitXor) => (DataType::U8, self),
            (DataType::Bool, Self::Product | Self::Min | Self::Minimum) => {
                (DataType::U8, Self::Min)
            }
            (DataType::Bool, _) => (DataType::U8, Self::Max),
            (_, Self::Maximum) => (data_type, Self::Max),
            (_, Self::Minimum) => (data_type, Self::Min),
            _ => (data_type, self),
        }
    }
}

impl fmt::Display for ReduceOp {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(match self {
            Self::Sum => "sum",
            Self::Product => "product",
            Self::Max => "max",
            Self::Min => "min",
            Self::Average => "average",
            Self::Maximum => "maximum",
            Self::Minimum => "minimum",
            Self::BitAnd => "bitwise and",
            Self::BitOr => "bitwise or",
            Self::BitXor => "bitwise xor",
        })
    }
}
