//! Element types and reduction operations.

use std::fmt;

use half::{bf16, f16};

mod sealed {
    pub trait Sealed {}
}

/// A number that collectives carry. Every bit pattern is a valid one.
pub trait Element: sealed::Sealed + Copy + Default + Send + Sync + fmt::Debug + 'static {
    /// This type's name at run time.
    const DATA_TYPE: DataType;
}

macro_rules! data_types {
    ($($variant:ident = $type:ident),*) => {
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
    F64 = f64
);

impl DataType {
    /// The type in which partial results accumulate and travel.
    #[inline]
    pub(crate) fn partial(self) -> Self {
        if matches!(self, Self::F16 | Self::Bf16) { Self::F32 } else { self }
    }
}

/// How a reduction combines the ranks' elements.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum ReduceOp {
    /// The sum. Integers wrap.
    Sum,
    /// The product. Integers wrap.
    Product,
    /// The greatest. NaN loses against any number.
    Max,
    /// The least. NaN loses against any number.
    Min,
    /// The sum, divided by the number of ranks. Integers wrap first, and then round towards zero.
    Average,
}

impl ReduceOp {
    /// Every operation.
    pub const ALL: &[Self] = &[Self::Sum, Self::Product, Self::Max, Self::Min, Self::Average];
}

impl fmt::Display for ReduceOp {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(match self {
            Self::Sum => "sum",
            Self::Product => "product",
            Self::Max => "max",
            Self::Min => "min",
            Self::Average => "average",
        })
    }
}
