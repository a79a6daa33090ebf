//! Compiles every size, offset, constant and signature that the transport declares against `verbs.h`.

use std::io::Write;
use std::process::{Command, Stdio};

#[path = "../../src/transport/verbs/abi.rs"]
mod abi;
#[allow(dead_code, unsafe_code)]
#[path = "../../src/transport/verbs/library.rs"]
mod library;

fn c_type(rust: &str) -> String {
    if let Some(target) = rust.strip_prefix("*mut ") {
        return format!("{} *", c_type(target));
    }
    let plain = match rust {
        "" | "c_void" => "void",
        "*const c_char" => "const char *",
        "c_int" => "int",
        "usize" => "size_t",
        "isize" => "ssize_t",
        "u8" | "u16" | "u32" | "u64" => return format!("uint{}_t", &rust[1..]),
        _ => return format!("struct {rust}"),
    };
    plain.to_owned()
}

#[test]
#[ignore = "needs libibverbs' headers"]
fn the_declarations_match_verbs_h() {
    let mut facts: Vec<_> = abi::CONSTANTS.iter().map(|(name, value)| format!("{name} == {value}")).collect();
    for (name, size, fields) in abi::STRUCTS {
        facts.extend(size.map(|size| format!("sizeof(struct {name}) == {size}")));
        for (field, offset, size) in fields.iter().filter(|(field, ..)| !field.starts_with('_')) {
            facts.push(format!("offsetof(struct {name}, {field}) == {offset}"));
            facts.push(format!("sizeof(((struct {name} *)0)->{field}) == {size}"));
        }
    }
    for (one, other) in [("rdma.rkey", "atomic.compare_add"), ("rdma.remote_addr", "atomic.remote_addr")] {
        facts.push(format!("offsetof(struct ibv_send_wr, wr.{one}) == offsetof(struct ibv_send_wr, wr.{other})"));
    }
    for (field, words) in [("sz", abi::WORDS_TO_SIZE), ("query_device_ex", abi::WORDS_TO_QUERY_DEVICE)] {
        let distance = format!("offsetof(struct verbs_context, context) - offsetof(struct verbs_context, {field})");
        facts.push(format!("{distance} == {words} * sizeof(size_t)"));
    }
    for (name, arguments, result) in library::FUNCTIONS {
        let arguments = arguments.iter().map(|argument| c_type(argument)).collect::<Vec<_>>().join(", ");
        // The exported call fills the beginning of the struct, which has a name of its own there.
        let arguments = arguments.replace("ibv_port_attr", "_compat_ibv_port_attr");
        facts.push(format!("__builtin_types_compatible_p(__typeof__({name}), {} ({arguments}))", c_type(result)));
    }
    let mut compiler =
        Command::new("cc").args(["-fsyntax-only", "-x", "c", "-"]).stdin(Stdio::piped()).spawn().expect("a C compiler");
    let assertions: String = facts.iter().map(|fact| format!("_Static_assert({fact}, \"{fact}\");\n")).collect();
    write!(compiler.stdin.take().unwrap(), "#include <infiniband/verbs.h>\n{assertions}").unwrap();
    assert!(compiler.wait().unwrap().success(), "the declarations differ from verbs.h");
}
