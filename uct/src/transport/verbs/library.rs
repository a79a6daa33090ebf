//! libibverbs, opened when a host that has a device first needs it.

use std::ffi::{c_char, c_int, c_void};
use std::path::PathBuf;
use std::sync::OnceLock;

use ucs::{Result, error};

use super::abi::*;

macro_rules! functions {
    (
        $($name:ident($($argument:ty),*) $(-> $result:ty)?;)+
        [$($optional:ident($($its_argument:ty),*) -> $its_result:ty;)+]
    ) => {
        /// The calls that the library exports. Those on the path of a message are in each context's `ops`.
        pub(super) struct Library {
            $(pub $name: unsafe extern "C" fn($($argument),*) $(-> $result)?,)+
            $(pub $optional: Option<unsafe extern "C" fn($($its_argument),*) -> $its_result>,)+
            _code: libloading::Library,
        }

        fn open() -> Result<Library, libloading::Error> {
            // SAFETY: its initialisers ask nothing of the caller, each type is that of `verbs.h`, and the code stays
            // loaded for as long as the pointers are kept.
            unsafe {
                let code = libloading::Library::new("libibverbs.so.1")?;
                Ok(Library {
                    $($name: *code.get(concat!(stringify!($name), "\0").as_bytes())?,)+
                    $($optional: code.get(concat!(stringify!($optional), "\0").as_bytes()).ok().map(|found| *found),)+
                    _code: code,
                })
            }
        }

        /// The C type of each, as Rust spells its parts.
        #[cfg(test)]
        #[allow(dead_code, reason = "the layout test reads it")]
        pub(super) const FUNCTIONS: &[(&str, &[&str], &str)] = &[
            $((stringify!($name), &[$(stringify!($argument)),*], stringify!($($result)?)),)+
            $((stringify!($optional), &[$(stringify!($its_argument)),*], stringify!($its_result)),)+
        ];
    };
}

functions! {
    ibv_get_device_list(*mut c_int) -> *mut *mut ibv_device;
    ibv_free_device_list(*mut *mut ibv_device);
    ibv_get_device_name(*mut ibv_device) -> *const c_char;
    ibv_open_device(*mut ibv_device) -> *mut ibv_context;
    ibv_close_device(*mut ibv_context) -> c_int;
    ibv_query_device(*mut ibv_context, *mut ibv_device_attr) -> c_int;
    ibv_query_port(*mut ibv_context, u8, *mut ibv_port_attr) -> c_int;
    ibv_query_pkey(*mut ibv_context, u8, c_int, *mut u16) -> c_int;
    _ibv_query_gid_table(*mut ibv_context, *mut ibv_gid_entry, usize, u32, usize) -> isize;
    ibv_get_async_event(*mut ibv_context, *mut ibv_async_event) -> c_int;
    ibv_ack_async_event(*mut ibv_async_event);
    ibv_event_type_str(u32) -> *const c_char;
    ibv_wc_status_str(u32) -> *const c_char;
    ibv_alloc_pd(*mut ibv_context) -> *mut ibv_pd;
    ibv_dealloc_pd(*mut ibv_pd) -> c_int;
    ibv_reg_mr_iova(*mut ibv_pd, *mut c_void, usize, u64, c_int) -> *mut ibv_mr;
    ibv_dereg_mr(*mut ibv_mr) -> c_int;
    ibv_create_comp_channel(*mut ibv_context) -> *mut ibv_comp_channel;
    ibv_destroy_comp_channel(*mut ibv_comp_channel) -> c_int;
    ibv_create_cq(*mut ibv_context, c_int, *mut c_void, *mut ibv_comp_channel, c_int) -> *mut ibv_cq;
    ibv_destroy_cq(*mut ibv_cq) -> c_int;
    ibv_get_cq_event(*mut ibv_comp_channel, *mut *mut ibv_cq, *mut *mut c_void) -> c_int;
    ibv_ack_cq_events(*mut ibv_cq, u32);
    ibv_create_srq(*mut ibv_pd, *mut ibv_srq_init_attr) -> *mut ibv_srq;
    ibv_destroy_srq(*mut ibv_srq) -> c_int;
    ibv_create_qp(*mut ibv_pd, *mut ibv_qp_init_attr) -> *mut ibv_qp;
    ibv_modify_qp(*mut ibv_qp, *mut ibv_qp_attr, c_int) -> c_int;
    ibv_destroy_qp(*mut ibv_qp) -> c_int;
    // Older libraries lack these.
    [ibv_reg_dmabuf_mr(*mut ibv_pd, u64, usize, u64, c_int, c_int) -> *mut ibv_mr;]
}

/// libibverbs reads `SYSFS_PATH` too.
fn sysfs() -> PathBuf {
    std::env::var_os("SYSFS_PATH").unwrap_or("/sys".into()).into()
}

/// The names of a device's ports, such as `mlx5_0:1`, for which it need not be opened.
pub(super) fn kernel_ports(device: &str) -> Vec<String> {
    let entries = std::fs::read_dir(sysfs().join("class/infiniband").join(device).join("ports"));
    entries.into_iter().flatten().flatten().map(|entry| format!("{device}:{}", entry.file_name().display())).collect()
}

/// The names of the devices that the kernel offers to programs.
pub(super) fn kernel_devices() -> Vec<String> {
    let entries = std::fs::read_dir(sysfs().join("class/infiniband_verbs")).into_iter().flatten().flatten();
    let names = entries.filter_map(|entry| std::fs::read_to_string(entry.path().join("ibdev")).ok());
    let mut names: Vec<_> = names.map(|name| name.trim().to_owned()).collect();
    names.sort();
    names
}

/// The library, which stays loaded. A failure is not kept, since descriptors may only be short for now.
pub(super) fn load() -> Result<&'static Library> {
    static LIBRARY: OnceLock<Library> = OnceLock::new();
    if let Some(library) = LIBRARY.get() {
        return Ok(library);
    }
    let library = open()
        .map_err(|error| error!(Unsupported, "libibverbs cannot be loaded ({error}); install rdma-core 32 or later"))?;
    Ok(LIBRARY.get_or_init(|| library))
}
