//! Compiles every size, offset and constant in `src/abi` against UCX's own headers.

use std::fmt::Write as _;
use std::io::Write as _;
use std::process::{Command, Stdio};

#[allow(dead_code, unused_imports, unused_macros)]
#[path = "../src/abi/mod.rs"]
mod abi;

fn assertions(minor: u32) -> String {
    let mut source = "#include <stddef.h>\n#include <ucp/api/ucp.h>\n".to_owned();
    let mut require = |expression: String, value: i64| {
        writeln!(source, "_Static_assert(({expression}) == {value}, \"{expression} is not {value}\");").unwrap();
    };
    require("UCP_API_MINOR".into(), minor.into());
    require("sizeof(ucs_status_t)".into(), size_of::<abi::Status>() as i64);
    require("(ucs_status_t)-1 < 0".into(), 1);
    for &(_, name, value) in abi::CONSTANTS.iter().filter(|constant| constant.0 <= minor) {
        require(name.into(), value);
    }
    for &(_, name, size, fields) in abi::STRUCTS.iter().filter(|item| item.0 <= minor) {
        // An older struct ends where its first missing field would begin.
        let size = fields.iter().find(|field| field.0 > minor).map_or(size, |field| field.2);
        require(format!("sizeof({name})"), size as i64);
        for &(_, field, offset, size) in fields.iter().filter(|field| field.0 <= minor) {
            require(format!("offsetof({name}, {field})"), offset as i64);
            require(format!("sizeof((({name} *)0)->{field})"), size as i64);
        }
    }
    source
}

fn check(minor: u32) {
    let variable = format!("UCX_1_{minor}_INCLUDE");
    let headers = std::env::var_os(&variable).unwrap_or_else(|| panic!("set {variable} to the folder that holds ucp/"));
    let mut compiler = Command::new("cc")
        .args(["-fsyntax-only", "-x", "c", "-", "-I"])
        .arg(headers)
        .stdin(Stdio::piped())
        .spawn()
        .expect("a C compiler");
    compiler.stdin.take().unwrap().write_all(assertions(minor).as_bytes()).unwrap();
    assert!(compiler.wait().unwrap().success(), "the ABI differs from UCX 1.{minor}'s headers");
}

#[test]
#[ignore = "needs UCX 1.13's headers: run `scripts/test-capi layout`"]
fn the_abi_matches_ucx_1_13() {
    check(13);
}

#[test]
#[ignore = "needs UCX 1.22's headers: run `scripts/test-capi layout`"]
fn the_abi_matches_ucx_1_22() {
    check(22);
}
