//! Declares the C types, and lists them so that a test can hold them against the C headers.

use crate::{address, completion, context, device, memory, queue_pair, receive_queue, request};

/// Where Rust puts the members of one C type.
#[derive(Clone, Copy, Debug)]
pub struct Layout {
    /// As C spells it, such as `struct ibv_wc`.
    pub name: &'static str,
    pub size: usize,
    pub members: &'static [Member],
}

#[derive(Clone, Copy, Debug)]
pub struct Member {
    /// Its designator in C, such as `wr.rdma.rkey`.
    pub name: &'static str,
    pub offset: usize,
    pub size: usize,
}

#[derive(Clone, Copy, Debug)]
pub struct Constant {
    /// The enum that it belongs to, such as `ibv_wc_status`.
    pub enumeration: &'static str,
    pub name: &'static str,
    pub value: i64,
}

/// Every struct of this crate.
pub fn layouts() -> Vec<Layout> {
    [
        address::LAYOUTS,
        completion::LAYOUTS,
        context::LAYOUTS,
        device::LAYOUTS,
        memory::LAYOUTS,
        queue_pair::LAYOUTS,
        receive_queue::LAYOUTS,
        request::LAYOUTS,
        &[request::NESTED],
    ]
    .concat()
}

/// Every constant of this crate.
pub fn constants() -> Vec<Constant> {
    [
        address::CONSTANTS,
        completion::CONSTANTS,
        device::CONSTANTS,
        memory::CONSTANTS,
        queue_pair::CONSTANTS,
        receive_queue::CONSTANTS,
        request::CONSTANTS,
    ]
    .concat()
}

macro_rules! member {
    ($owner:ty, $($field:ident).+ $(as $($c:tt).+)?, $type:ty) => {
        $crate::layout::Member {
            name: [$(stringify!($($c).+),)? stringify!($($field).+)][0],
            offset: std::mem::offset_of!($owner, $($field).+),
            size: size_of::<$type>(),
        }
    };
}

macro_rules! c_structs {
    ($($(#[$meta:meta])* $kind:ident $name:ident {
        $($(#[$doc:meta])* $field:ident $(as $($c:tt).+)?: $type:ty,)*
    })*) => {
        $(
            $(#[$meta])*
            #[repr(C)]
            #[derive(Clone, Copy)]
            pub struct $name {
                $($(#[$doc])* pub $field: $type,)*
            }

            impl Default for $name {
                #[inline]
                fn default() -> Self {
                    // SAFETY: the members are integers, raw pointers and optional functions.
                    unsafe { std::mem::zeroed() }
                }
            }
        )*

        pub(crate) const LAYOUTS: &[$crate::layout::Layout] = &[$($crate::layout::Layout {
            name: concat!(stringify!($kind), " ", stringify!($name)),
            size: size_of::<$name>(),
            members: &[$($crate::layout::member!($name, $field $(as $($c).+)?, $type),)*],
        },)*];
    };
}

macro_rules! c_enums {
    ($($name:ident: $type:ty { $($constant:ident = $value:expr,)* })*) => {
        $(
            pub type $name = $type;
            $(pub const $constant: $name = $value;)*
        )*

        pub(crate) const CONSTANTS: &[$crate::layout::Constant] = &[$($($crate::layout::Constant {
            enumeration: stringify!($name),
            name: stringify!($constant),
            value: $constant as i64,
        },)*)*];
    };
}

pub(crate) use {c_enums, c_structs, member};
