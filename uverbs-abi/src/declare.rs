//! Macros that declare the ABI and record what a C compiler must agree with.

/// The shape of a struct.
#[derive(Clone, Copy, Debug)]
pub struct Layout {
    /// Its tag in C.
    pub name: &'static str,
    /// Its size in bytes.
    pub size: usize,
    /// Its alignment in bytes.
    pub align: usize,
    /// Its fields, in order.
    pub fields: &'static [Field],
}

/// The place of a field.
#[derive(Clone, Copy, Debug)]
pub struct Field {
    /// Its name in Rust: the C name, after `r#` if that is a keyword.
    pub name: &'static str,
    /// Its offset in bytes.
    pub offset: usize,
    /// Its size in bytes.
    pub size: usize,
}

/// An enumerated value, which C calls `prefix` followed by `name`.
#[derive(Clone, Copy, Debug)]
pub struct Constant {
    /// The start of its C name.
    pub prefix: &'static str,
    /// Its name in Rust.
    pub name: &'static str,
    /// Its value.
    pub value: u64,
}

macro_rules! structs {
    ($($(#[$meta:meta])* $name:ident = $tag:literal { $($field:ident: $type:ty,)* })*) => {
        $(
            #[repr(C)]
            $(#[$meta])*
            #[derive(Clone, Copy, Debug, PartialEq, Eq)]
            #[derive(zerocopy::FromBytes, zerocopy::IntoBytes)]
            #[derive(zerocopy::Immutable, zerocopy::KnownLayout)]
            #[allow(missing_docs, reason = "the fields are the kernel's")]
            pub struct $name {
                $(pub $field: $type,)*
            }

            impl Default for $name {
                fn default() -> Self {
                    zerocopy::FromZeros::new_zeroed()
                }
            }
        )*

        pub(crate) const LAYOUTS: &[crate::Layout] = &[$(crate::Layout {
            name: $tag,
            size: size_of::<$name>(),
            align: align_of::<$name>(),
            fields: &[$(crate::Field {
                name: stringify!($field),
                offset: core::mem::offset_of!($name, $field),
                size: size_of::<$type>(),
            },)*],
        },)*];
    };
}

/// Values that the kernel does not export take the prefix under which libibverbs does.
macro_rules! constants {
    ($($(#[$meta:meta])* $module:ident: $type:ty = $prefix:literal {
        $($name:ident = $value:expr,)*
    })*) => {
        $(
            $(#[$meta])*
            pub mod $module {
                $(
                    #[doc = concat!("`", $prefix, stringify!($name), "`.")]
                    pub const $name: $type = $value;
                )*
            }
        )*

        pub(crate) const CONSTANTS: &[crate::Constant] = &[$($(crate::Constant {
            prefix: $prefix,
            name: stringify!($name),
            value: $module::$name as u64,
        },)*)*];
    };
}

macro_rules! commands {
    (@extended opcode) => { false };
    (@extended ex_opcode) => { true };
    ($($command:ident: $table:ident::$opcode:ident => $response:ty,)*) => {
        $(impl crate::Command for $command {
            const OPCODE: u32 = crate::$table::$opcode;
            const EXTENDED: bool = commands!(@extended $table);
            type Response = $response;
        })*
    };
}
