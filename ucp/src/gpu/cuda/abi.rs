//! The calls and constants of `cuda.h` that rucx uses. All but the optional calls are in the drivers of
//! CUDA 11.3 and later.

#![allow(non_snake_case)]

use std::ffi::{c_char, c_int, c_uint, c_ulonglong, c_void};

pub type CUresult = c_uint;
pub type CUdevice = c_int;
pub type CUdeviceptr = c_ulonglong;
pub type CUmemGenericAllocationHandle = c_ulonglong;
pub type CUcontext = *mut c_void;
pub type CUstream = *mut c_void;
pub type CUevent = *mut c_void;
pub type CUpointerAttribute = c_uint;
pub type CUmemAllocationHandleType = c_uint;
pub type CUstreamCaptureMode = c_uint;
pub type CUdeviceAttribute = c_uint;
pub type CUmemRangeHandleType = c_uint;
pub type CUflushGPUDirectRDMAWritesTarget = c_uint;
pub type CUflushGPUDirectRDMAWritesScope = c_uint;
pub type CUstreamCallback = unsafe extern "C" fn(CUstream, CUresult, *mut c_void);

#[derive(Clone, Copy)]
#[repr(C)]
pub struct CUipcMemHandle(pub [u8; 64]);

#[repr(C)]
pub struct CUmemAccessDesc {
    pub location_type: c_uint,
    pub location_id: c_int,
    pub flags: c_uint,
}

macro_rules! constants {
    ($($name:ident = $value:literal),+ $(,)?) => {
        $(pub const $name: c_uint = $value;)+

        #[cfg(test)]
        const CONSTANTS: &[(&str, c_uint)] = &[$((stringify!($name), $name)),+];
    };
}

constants! {
    CUDA_SUCCESS = 0, CUDA_ERROR_INVALID_VALUE = 1, CUDA_ERROR_OUT_OF_MEMORY = 2, CUDA_ERROR_NO_DEVICE = 100,
    CUDA_ERROR_INVALID_DEVICE = 101, CUDA_ERROR_INVALID_HANDLE = 400, CUDA_ERROR_NOT_READY = 600,
    CUDA_ERROR_NOT_SUPPORTED = 801,
    CU_POINTER_ATTRIBUTE_CONTEXT = 1, CU_POINTER_ATTRIBUTE_MEMORY_TYPE = 2, CU_POINTER_ATTRIBUTE_BUFFER_ID = 7,
    CU_POINTER_ATTRIBUTE_IS_MANAGED = 8, CU_POINTER_ATTRIBUTE_DEVICE_ORDINAL = 9,
    CU_POINTER_ATTRIBUTE_IS_LEGACY_CUDA_IPC_CAPABLE = 10, CU_POINTER_ATTRIBUTE_ALLOWED_HANDLE_TYPES = 14,
    CU_MEMORYTYPE_DEVICE = 2, CU_STREAM_NON_BLOCKING = 1, CU_EVENT_DISABLE_TIMING = 2,
    CU_IPC_MEM_LAZY_ENABLE_PEER_ACCESS = 1, CU_MEM_HANDLE_TYPE_POSIX_FILE_DESCRIPTOR = 1,
    CU_MEM_LOCATION_TYPE_DEVICE = 1, CU_MEM_ACCESS_FLAGS_PROT_READWRITE = 3, CU_STREAM_CAPTURE_MODE_RELAXED = 2,
    CU_DEVICE_ATTRIBUTE_GPU_DIRECT_RDMA_FLUSH_WRITES_OPTIONS = 117,
    CU_DEVICE_ATTRIBUTE_GPU_DIRECT_RDMA_WRITES_ORDERING = 118, CU_DEVICE_ATTRIBUTE_DMA_BUF_SUPPORTED = 124,
    CU_POINTER_ATTRIBUTE_SYNC_MEMOPS = 6, CU_MEM_RANGE_HANDLE_TYPE_DMA_BUF_FD = 1,
    CU_FLUSH_GPU_DIRECT_RDMA_WRITES_OPTION_HOST = 1, CU_GPU_DIRECT_RDMA_WRITES_ORDERING_OWNER = 100,
    CU_FLUSH_GPU_DIRECT_RDMA_WRITES_TARGET_CURRENT_CTX = 0, CU_FLUSH_GPU_DIRECT_RDMA_WRITES_TO_OWNER = 100,
}

macro_rules! functions {
    ($($name:ident($($argument:ty),*);)+ [$($optional:ident($($its_argument:ty),*);)+]) => {
        /// Each returns a `CUresult`.
        pub struct Functions {
            $(pub $name: unsafe extern "C" fn($($argument),*) -> CUresult,)+
            $(pub $optional: Option<unsafe extern "C" fn($($its_argument),*) -> CUresult>,)+
            _code: libloading::Library,
        }

        impl Functions {
            /// # Safety
            /// `code` is the CUDA driver.
            pub unsafe fn find(code: libloading::Library) -> Result<Self, libloading::Error> {
                // SAFETY: each type is that of `cuda.h`, and the code stays loaded for as long as the pointers are kept.
                unsafe {
                    Ok(Self {
                        $($name: *code.get(concat!(stringify!($name), "\0").as_bytes())?,)+
                        $($optional: code.get(concat!(stringify!($optional), "\0").as_bytes()).ok().map(|it| *it),)+
                        _code: code,
                    })
                }
            }
        }

        #[cfg(test)]
        const FUNCTIONS: &[(&str, &[&str])] = &[
            $((stringify!($name), &[$(stringify!($argument)),*]),)+
            $((stringify!($optional), &[$(stringify!($its_argument)),*]),)+
        ];
    };
}

functions! {
    cuInit(c_uint);
    cuGetErrorName(CUresult, *mut *const c_char);
    cuDeviceGetCount(*mut c_int);
    cuDeviceGet(*mut CUdevice, c_int);
    cuDeviceGetName(*mut c_char, c_int, CUdevice);
    cuDevicePrimaryCtxRetain(*mut CUcontext, CUdevice);
    cuCtxGetDevice(*mut CUdevice);
    cuCtxPushCurrent_v2(CUcontext);
    cuCtxPopCurrent_v2(*mut CUcontext);
    cuThreadExchangeStreamCaptureMode(*mut CUstreamCaptureMode);
    cuPointerGetAttributes(c_uint, *mut CUpointerAttribute, *mut *mut c_void, CUdeviceptr);
    cuMemGetAddressRange_v2(*mut CUdeviceptr, *mut usize, CUdeviceptr);
    cuMemAlloc_v2(*mut CUdeviceptr, usize);
    cuMemFree_v2(CUdeviceptr);
    cuMemHostAlloc(*mut *mut c_void, usize, c_uint);
    cuMemFreeHost(*mut c_void);
    cuMemsetD8Async(CUdeviceptr, u8, usize, CUstream);
    cuMemcpyAsync(CUdeviceptr, CUdeviceptr, usize, CUstream);
    cuStreamCreate(*mut CUstream, c_uint);
    cuStreamDestroy_v2(CUstream);
    cuStreamSynchronize(CUstream);
    cuStreamWaitEvent(CUstream, CUevent, c_uint);
    cuStreamAddCallback(CUstream, CUstreamCallback, *mut c_void, c_uint);
    cuEventCreate(*mut CUevent, c_uint);
    cuEventDestroy_v2(CUevent);
    cuEventRecord(CUevent, CUstream);
    cuEventQuery(CUevent);
    cuIpcGetMemHandle(*mut CUipcMemHandle, CUdeviceptr);
    cuIpcOpenMemHandle_v2(*mut CUdeviceptr, CUipcMemHandle, c_uint);
    cuIpcCloseMemHandle(CUdeviceptr);
    cuMemRetainAllocationHandle(*mut CUmemGenericAllocationHandle, *mut c_void);
    cuMemExportToShareableHandle(*mut c_void, CUmemGenericAllocationHandle, CUmemAllocationHandleType, c_ulonglong);
    cuMemImportFromShareableHandle(*mut CUmemGenericAllocationHandle, *mut c_void, CUmemAllocationHandleType);
    cuMemRelease(CUmemGenericAllocationHandle);
    cuMemAddressReserve(*mut CUdeviceptr, usize, usize, CUdeviceptr, c_ulonglong);
    cuMemAddressFree(CUdeviceptr, usize);
    cuMemMap(CUdeviceptr, usize, usize, CUmemGenericAllocationHandle, c_ulonglong);
    cuMemUnmap(CUdeviceptr, usize);
    cuMemSetAccess(CUdeviceptr, usize, *const CUmemAccessDesc, usize);
    cuDeviceGetAttribute(*mut c_int, CUdeviceAttribute, CUdevice);
    cuPointerSetAttribute(*const c_void, CUpointerAttribute, CUdeviceptr);
    cuFlushGPUDirectRDMAWrites(CUflushGPUDirectRDMAWritesTarget, CUflushGPUDirectRDMAWritesScope);
    // Optional.
    [cuMemGetHandleForAddressRange(*mut c_void, CUdeviceptr, usize, CUmemRangeHandleType, c_ulonglong);]
}

#[cfg(test)]
mod tests {
    use std::io::Write;
    use std::mem::offset_of;
    use std::process::{Command, Stdio};

    use super::*;

    fn in_c(rust: &str) -> String {
        if let Some(target) = rust.strip_prefix("*mut ") {
            return format!("{} *", in_c(target));
        }
        if let Some(target) = rust.strip_prefix("*const ") {
            return format!("{} const *", in_c(target));
        }
        match rust {
            "c_uint" => "unsigned",
            "c_ulonglong" => "unsigned long long",
            "u8" => "unsigned char",
            "usize" => "size_t",
            "CUpointerAttribute" => "CUpointer_attribute",
            "CUdeviceAttribute" => "CUdevice_attribute",
            other => other.trim_start_matches("c_"),
        }
        .to_owned()
    }

    #[test]
    #[ignore = "it needs a C compiler that finds cuda.h; scripts/ci/cuda runs it"]
    fn the_declarations_are_those_of_the_header() {
        let functions = FUNCTIONS.iter().map(|(name, arguments)| {
            let arguments = Vec::from_iter(arguments.iter().map(|argument| in_c(argument))).join(", ");
            format!("__builtin_types_compatible_p(__typeof__({name}), CUresult({arguments}))")
        });
        macro_rules! sizes {
            ($($name:ident)+) => { [$(format!("sizeof({}) == {}", in_c(stringify!($name)), size_of::<$name>())),+] };
        }
        let sizes = sizes!(CUresult CUdevice CUdeviceptr CUmemGenericAllocationHandle CUcontext CUstream CUevent
            CUpointerAttribute CUmemAllocationHandleType CUipcMemHandle CUmemAccessDesc CUdeviceAttribute
            CUmemRangeHandleType CUflushGPUDirectRDMAWritesTarget CUflushGPUDirectRDMAWritesScope);
        let offsets =
            [("location.id", offset_of!(CUmemAccessDesc, location_id)), ("flags", offset_of!(CUmemAccessDesc, flags))]
                .map(|(field, offset)| format!("__builtin_offsetof(CUmemAccessDesc, {field}) == {offset}"));
        let constants = CONSTANTS.iter().map(|(name, value)| format!("{name} == {value}"));

        let mut compiler = Command::new("cc");
        let compiler = compiler.args(["-fsyntax-only", "-include", "cuda.h", "-xc", "-"]).stdin(Stdio::piped());
        let mut compiler = compiler.spawn().unwrap();
        for claim in functions.chain(sizes).chain(offsets).chain(constants) {
            writeln!(compiler.stdin.as_ref().unwrap(), "_Static_assert({claim}, \"{claim}\");").unwrap();
        }
        assert!(compiler.wait().unwrap().success());
    }
}
