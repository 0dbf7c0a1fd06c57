//! Loads libibverbs.

use std::ffi::CStr;
use std::io;
use std::sync::OnceLock;

use libc::{c_char, c_int, c_void};

use crate::*;

macro_rules! functions {
    ($($name:ident($($argument:ty),*) $(-> $result:ty)?;)*) => {
        /// The exported functions of libibverbs.
        #[derive(Debug)]
        pub struct Library {
            $(
                #[doc = concat!("See ", stringify!($name), "(3).")]
                pub $name: unsafe extern "C" fn($($argument),*) $(-> $result)?,
            )*
        }

        fn load() -> Result<Library, String> {
            // SAFETY: the name is a C string, and the library is never unloaded.
            let file = unsafe { libc::dlopen(c"libibverbs.so.1".as_ptr(), libc::RTLD_NOW) };
            if file.is_null() {
                return Err(loader_error());
            }
            Ok(Library {$($name: {
                let symbol = symbol(file, concat!(stringify!($name), "\0"))?;
                // SAFETY: this is the function's signature in <infiniband/verbs.h>.
                unsafe {
                    std::mem::transmute::<
                        *mut c_void,
                        unsafe extern "C" fn($($argument),*) $(-> $result)?,
                    >(symbol)
                }
            },)*})
        }
    };
}

functions! {
    ibv_fork_init() -> c_int;
    ibv_get_device_list(*mut c_int) -> *mut *mut ibv_device;
    ibv_free_device_list(*mut *mut ibv_device);
    ibv_get_device_name(*mut ibv_device) -> *const c_char;
    ibv_open_device(*mut ibv_device) -> *mut ibv_context;
    ibv_close_device(*mut ibv_context) -> c_int;
    ibv_query_device(*mut ibv_context, *mut ibv_device_attr) -> c_int;
    ibv_query_port(*mut ibv_context, u8, *mut ibv_port_attr) -> c_int;
    ibv_query_gid(*mut ibv_context, u8, c_int, *mut ibv_gid) -> c_int;
    ibv_get_async_event(*mut ibv_context, *mut ibv_async_event) -> c_int;
    ibv_ack_async_event(*mut ibv_async_event);
    ibv_alloc_pd(*mut ibv_context) -> *mut ibv_pd;
    ibv_dealloc_pd(*mut ibv_pd) -> c_int;
    ibv_reg_mr(*mut ibv_pd, *mut c_void, usize, u32) -> *mut ibv_mr;
    ibv_reg_mr_iova(*mut ibv_pd, *mut c_void, usize, u64, u32) -> *mut ibv_mr;
    ibv_rereg_mr(*mut ibv_mr, u32, *mut ibv_pd, *mut c_void, usize, u32) -> c_int;
    ibv_dereg_mr(*mut ibv_mr) -> c_int;
    ibv_create_comp_channel(*mut ibv_context) -> *mut ibv_comp_channel;
    ibv_destroy_comp_channel(*mut ibv_comp_channel) -> c_int;
    ibv_create_cq(*mut ibv_context, c_int, *mut c_void, *mut ibv_comp_channel, c_int) -> *mut ibv_cq;
    ibv_resize_cq(*mut ibv_cq, c_int) -> c_int;
    ibv_destroy_cq(*mut ibv_cq) -> c_int;
    ibv_get_cq_event(*mut ibv_comp_channel, *mut *mut ibv_cq, *mut *mut c_void) -> c_int;
    ibv_ack_cq_events(*mut ibv_cq, u32);
    ibv_create_srq(*mut ibv_pd, *mut ibv_srq_init_attr) -> *mut ibv_srq;
    ibv_modify_srq(*mut ibv_srq, *mut ibv_srq_attr, u32) -> c_int;
    ibv_query_srq(*mut ibv_srq, *mut ibv_srq_attr) -> c_int;
    ibv_destroy_srq(*mut ibv_srq) -> c_int;
    ibv_create_qp(*mut ibv_pd, *mut ibv_qp_init_attr) -> *mut ibv_qp;
    ibv_qp_to_qp_ex(*mut ibv_qp) -> *mut ibv_qp_ex;
    ibv_modify_qp(*mut ibv_qp, *mut ibv_qp_attr, u32) -> c_int;
    ibv_query_qp(*mut ibv_qp, *mut ibv_qp_attr, u32, *mut ibv_qp_init_attr) -> c_int;
    ibv_destroy_qp(*mut ibv_qp) -> c_int;
    ibv_create_ah(*mut ibv_pd, *mut ibv_ah_attr) -> *mut ibv_ah;
    ibv_destroy_ah(*mut ibv_ah) -> c_int;
    ibv_attach_mcast(*mut ibv_qp, *const ibv_gid, u16) -> c_int;
    ibv_detach_mcast(*mut ibv_qp, *const ibv_gid, u16) -> c_int;
}

/// The system's libibverbs, loaded on first use.
pub fn library() -> io::Result<&'static Library> {
    static LIBRARY: OnceLock<Result<Library, String>> = OnceLock::new();
    LIBRARY
        .get_or_init(load)
        .as_ref()
        .map_err(|why| io::Error::new(io::ErrorKind::NotFound, &**why))
}

/// For the methods of resources, whose existence shows that the library loaded.
pub(super) fn loaded() -> &'static Library {
    library().expect("a resource comes from the library")
}

fn symbol(file: *mut c_void, terminated_name: &str) -> Result<*mut c_void, String> {
    // SAFETY: `file` is an open library and the name ends with a NUL.
    let address = unsafe { libc::dlsym(file, terminated_name.as_ptr().cast()) };
    if address.is_null() { Err(loader_error()) } else { Ok(address) }
}

fn loader_error() -> String {
    // SAFETY: called just after a loader call failed, so there is a message.
    let message = unsafe { CStr::from_ptr(libc::dlerror()) };
    format!("cannot load libibverbs: {}", message.to_string_lossy())
}
