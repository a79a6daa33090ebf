//! The library's version, and `ucp_context_h`.

use std::ffi::{c_char, c_uint};

use libc::FILE;
use ucp::Settings;

use crate::abi::*;
use crate::convert::{from_handle, into_handle, name, print, string};
use crate::state::context::Context;
use crate::state::gpu;
use crate::state::request::{ClientArea, HEADER_SIZE};
use crate::state::staging;
use crate::status::{invalid, or_default, to_status, unsupported};

#[unsafe(no_mangle)]
unsafe extern "C" fn ucp_get_version(major: *mut c_uint, minor: *mut c_uint, release: *mut c_uint) {
    for (to, number) in [(major, 1), (minor, 22), (release, 0)] {
        // SAFETY: the C contract.
        unsafe { to.write(number) };
    }
}

#[unsafe(no_mangle)]
extern "C" fn ucp_get_version_string() -> *const c_char {
    c"1.22.0".as_ptr()
}

#[unsafe(no_mangle)]
unsafe extern "C" fn ucp_lib_query(attr: *mut ucp_lib_attr_t) -> Status {
    // SAFETY: the C contract.
    unsafe { set!(attr.max_thread_level if UCP_LIB_ATTR_FIELD_MAX_THREAD_LEVEL => UCS_THREAD_MODE_MULTI) };
    UCS_OK
}

/// MPI libraries allocate temporary buffers in each collective. glibc returns such memory to the kernel at every `free`,
/// and faults it in again, until it has seen a larger block freed. C UCX's start frees one, so its clients count on that.
fn raise_heap_thresholds() {
    let mut block = Vec::<u8>::new();
    _ = block.try_reserve_exact(2 << 20);
    std::hint::black_box(block);
}

#[unsafe(no_mangle)]
unsafe extern "C" fn ucp_init_version(
    api_major: c_uint,
    api_minor: c_uint,
    params: *const ucp_params_t,
    config: Option<&Settings>,
    out: *mut *mut Context,
) -> Status {
    // SAFETY: the C contract.
    to_status(|| unsafe {
        let settings = config.cloned().map_or_else(|| crate::config::read(None, None), Ok)?;
        if api_major != 1 {
            return Err(unsupported(format_args!("version {api_major}.{api_minor} of the API")));
        }
        let features = get!(params.features if UCP_PARAM_FIELD_FEATURES).ok_or_else(|| invalid("no features"))?;
        let client_area = ClientArea::new(
            get!(params.request_size if UCP_PARAM_FIELD_REQUEST_SIZE).unwrap_or(0),
            get!(params.request_init if UCP_PARAM_FIELD_REQUEST_INIT).flatten(),
            get!(params.request_cleanup if UCP_PARAM_FIELD_REQUEST_CLEANUP).flatten(),
        )?;
        let given = get!(params.name if UCP_PARAM_FIELD_NAME).and_then(|text| string(text));
        let name = given.as_deref().map(name);
        if settings.cuda() {
            gpu::look_for_driver();
        }
        raise_heap_thresholds();
        out.write(into_handle(Context::new(ucp::Context::new(settings)?, features, api_minor, client_area, name)));
        Ok(())
    })
}

#[unsafe(no_mangle)]
unsafe extern "C" fn ucp_cleanup(context: *mut Context) {
    // SAFETY: the C contract.
    or_default(|| drop(unsafe { from_handle(context) }));
    staging::clear();
}

#[unsafe(no_mangle)]
unsafe extern "C" fn ucp_context_query(context: &Context, attr: *mut ucp_context_attr_t) -> Status {
    let has_cuda = context.engine().settings().cuda() && (ucp::raw::gpu_is_installed() || gpu::look_for_driver());
    let cuda = if has_cuda { 1 << UCS_MEMORY_TYPE_CUDA | 1 << UCS_MEMORY_TYPE_CUDA_MANAGED } else { 0 };
    // SAFETY: the C contract.
    unsafe {
        set!(attr.request_size if UCP_ATTR_FIELD_REQUEST_SIZE => HEADER_SIZE);
        set!(attr.thread_mode if UCP_ATTR_FIELD_THREAD_MODE => UCS_THREAD_MODE_MULTI);
        set!(attr.memory_types if UCP_ATTR_FIELD_MEMORY_TYPES => 1 << UCS_MEMORY_TYPE_HOST | cuda);
        set!(attr.name if UCP_ATTR_FIELD_NAME => context.name());
        set!(attr.device_counter_size if UCP_ATTR_FIELD_DEVICE_COUNTER_SIZE => 0);
    }
    UCS_OK
}

/// Open MPI parses the resource lines to decide whether to use the library.
#[unsafe(no_mangle)]
unsafe extern "C" fn ucp_context_print_info(context: &Context, stream: *mut FILE) {
    // SAFETY: the C contract.
    or_default(|| unsafe {
        print(stream, concat!("# UCP context of rucx ", env!("CARGO_PKG_VERSION"), "\n"));
        // Open MPI looks here for the names in `pml_ucx_tls`, so a transport is listed under UCX's names too.
        let resources = context.engine().devices().iter().enumerate().flat_map(|(number, device)| {
            ucs::settings::transport_names(device.transport.name()).map(move |name| (number, name, &device.name))
        });
        for (index, (number, transport, device)) in resources.enumerate() {
            print(stream, &format!("# resource {index} : md 0 dev {number} flags -- {transport}/{device}\n"));
        }
    });
}
