//! The few declarations of `pmix.h` that a client needs. A test compares them with the header.
#![allow(unsafe_code)]

use std::ffi::{CStr, c_char, c_int};

use libloading::os::unix::{Library, RTLD_GLOBAL, RTLD_NOW};

pub const LIBRARY: &str = "libpmix.so.2";

pub const SUCCESS: c_int = 0;
pub const RANK_WILDCARD: u32 = u32::MAX - 1;
pub const SCOPE_GLOBAL: u8 = 3;
pub const TYPE_BOOL: u16 = 1;
pub const TYPE_UINT32: u16 = 14;
pub const TYPE_BYTE_OBJECT: u16 = 27;
pub const JOB_SIZE: &CStr = c"pmix.job.size";
pub const COLLECT_DATA: &CStr = c"pmix.collect";

#[derive(Clone, Copy, Debug)]
#[repr(C)]
pub struct Proc {
    pub nspace: [u8; 256],
    pub rank: u32,
}

#[derive(Clone, Copy)]
#[repr(C)]
pub struct ByteObject {
    pub bytes: *mut u8,
    pub size: usize,
}

#[repr(C)]
pub union Data {
    pub flag: bool,
    pub uint32: u32,
    pub bo: ByteObject,
    /// The size and the alignment of the members that we do not use.
    _others: ([usize; 3], [u64; 0]),
}

#[repr(C)]
pub struct Value {
    pub kind: u16,
    pub data: Data,
}

#[repr(C)]
pub struct Info {
    pub key: [u8; 512],
    pub flags: u32,
    pub value: Value,
}

macro_rules! functions {
    ($($field:ident = $symbol:ident($($argument:ty),*) -> $result:ty;)+) => {
        #[derive(Debug)]
        pub struct Functions {
            $(pub $field: unsafe extern "C" fn($($argument),*) -> $result,)+
        }

        impl Functions {
            /// The library is never closed, since its thread may outlive the client.
            pub fn load(name: &str) -> Result<Functions, libloading::Error> {
                // SAFETY: libpmix's initialisers have no conditions, and the test below checks each function's type.
                unsafe {
                    // Global, because its plugins look its symbols up there.
                    let library = std::mem::ManuallyDrop::new(Library::open(Some(name), RTLD_NOW | RTLD_GLOBAL)?);
                    Ok(Functions { $($field: *library.get(stringify!($symbol).as_bytes())?,)+ })
                }
            }
        }

        /// Each function's name, result and arguments.
        #[cfg(test)]
        const SIGNATURES: &[(&str, &str, &[&str])] =
            &[$((stringify!($symbol), stringify!($result), &[$(stringify!($argument)),*])),+];
    };
}

functions! {
    init = PMIx_Init(*mut Proc, *mut Info, usize) -> c_int;
    finalize = PMIx_Finalize(*const Info, usize) -> c_int;
    abort = PMIx_Abort(c_int, *const c_char, *mut Proc, usize) -> c_int;
    put = PMIx_Put(u8, *const c_char, *mut Value) -> c_int;
    commit = PMIx_Commit() -> c_int;
    fence = PMIx_Fence(*const Proc, usize, *const Info, usize) -> c_int;
    get = PMIx_Get(*const Proc, *const c_char, *const Info, usize, *mut *mut Value) -> c_int;
    error_string = PMIx_Error_string(c_int) -> *const c_char;
}

#[cfg(test)]
mod tests {
    use std::io::Write;
    use std::mem::offset_of;
    use std::process::{Command, Stdio};

    use super::*;

    fn c_type(rust: &str) -> String {
        match rust.split_once(' ') {
            Some(("*const", target)) => format!("{} const *", c_type(target)),
            Some((_, target)) => format!("{} *", c_type(target)),
            None => match rust {
                "usize" => "size_t".into(),
                "u8" => "uint8_t".into(),
                _ => rust.strip_prefix("c_").map_or_else(|| format!("pmix_{}_t", rust.to_lowercase()), str::to_owned),
            },
        }
    }

    /// What must hold in C.
    fn claims() -> Vec<String> {
        let numbers = [
            ("PMIX_SUCCESS", SUCCESS as usize),
            ("PMIX_RANK_WILDCARD", RANK_WILDCARD as usize),
            ("PMIX_GLOBAL", SCOPE_GLOBAL.into()),
            ("PMIX_BOOL", TYPE_BOOL.into()),
            ("PMIX_UINT32", TYPE_UINT32.into()),
            ("PMIX_BYTE_OBJECT", TYPE_BYTE_OBJECT.into()),
            ("sizeof(pmix_proc_t)", size_of::<Proc>()),
            ("offsetof(pmix_proc_t, rank)", offset_of!(Proc, rank)),
            ("sizeof(pmix_data_type_t)", size_of::<u16>()),
            ("sizeof(pmix_value_t)", size_of::<Value>()),
            ("_Alignof(pmix_value_t)", align_of::<Value>()),
            ("offsetof(pmix_value_t, data)", offset_of!(Value, data)),
            ("offsetof(pmix_value_t, data.bo.bytes)", offset_of!(Value, data.bo.bytes)),
            ("offsetof(pmix_value_t, data.bo.size)", offset_of!(Value, data.bo.size)),
            ("sizeof(pmix_info_t)", size_of::<Info>()),
            ("offsetof(pmix_info_t, flags)", offset_of!(Info, flags)),
            ("offsetof(pmix_info_t, value)", offset_of!(Info, value)),
        ];
        let keys = [("PMIX_JOB_SIZE", JOB_SIZE), ("PMIX_COLLECT_DATA", COLLECT_DATA)];
        let functions = SIGNATURES.iter().map(|(name, result, arguments)| {
            let arguments: Vec<_> = arguments.iter().map(|argument| c_type(argument)).collect();
            let arguments = if arguments.is_empty() { "void".into() } else { arguments.join(", ") };
            format!("__builtin_types_compatible_p(__typeof__({name}), {}({arguments}))", c_type(result))
        });
        let numbers = numbers.map(|(name, value)| format!("({name}) == {value}"));
        functions.chain(numbers).chain(keys.map(|(name, key)| format!("!__builtin_strcmp({name}, {key:?})"))).collect()
    }

    #[test]
    fn the_declarations_agree_with_the_header() {
        let found = Command::new("pkg-config").args(["--cflags", "pmix"]).output();
        let Some(found) = found.ok().filter(|found| found.status.success()) else {
            assert!(std::env::var_os("CI").is_none(), "pkg-config does not find pmix.h");
            return eprintln!("skipped: pkg-config does not find pmix.h; install libpmix-dev");
        };
        let mut compiler = Command::new("cc");
        compiler.args(String::from_utf8(found.stdout).unwrap().split_whitespace());
        let mut compiler = compiler.args(["-fsyntax-only", "-xc", "-"]).stdin(Stdio::piped()).spawn().unwrap();
        let claims: Vec<_> = claims().iter().map(|claim| format!("_Static_assert({claim}, {claim:?});\n")).collect();
        write!(compiler.stdin.take().unwrap(), "#include <stddef.h>\n#include <pmix.h>\n{}", claims.concat()).unwrap();
        assert!(compiler.wait().unwrap().success());
        Functions::load(LIBRARY).unwrap();
    }
}
