//! The pages on reliability and troubleshooting quote limits, cases and messages, which must be the real ones.

use std::fs;
use std::path::Path;
use std::process::Command;

fn read(path: &str) -> String {
    fs::read_to_string(Path::new(env!("CARGO_MANIFEST_DIR")).join("..").join(path)).unwrap()
}

/// The parts of a text that are between backticks.
fn quoted(text: &str) -> impl Iterator<Item = &str> {
    text.split('`').skip(1).step_by(2)
}

#[test]
fn limits_have_their_values() {
    macro_rules! named {
        ($($layer:ident: $($name:ident)+;)+) => { [$($((stringify!($name), $layer::limits::$name),)+)+] };
    }
    let sizes = named! {
        ucp: AM_HEADER PRIVATE_DATA STREAM_WINDOW FIRST_CREDIT AM_BUDGET GPU_BLOCKS;
        uct: INTRODUCTION ADDRESS GREETING KEY TCP_ADDRESSES HANDSHAKES WAITING_CALLERS;
        uct: AWAITED_REPLIES AWAITED_BYTES SERVED_BACKLOG RAILS KEPT_BYTES ATTACHED_CALL;
    };
    let times = named! {
        ucp: GPU_RECALL;
        uct: CROWDED_HANDSHAKE SERVING_TIME;
    };
    let page = read("docs/reliability.md");
    let is_stated = |name: &str, value: &str| page.contains(&format!("| {value} | `{name}` |"));
    for (name, size) in sizes {
        assert!(is_stated(name, &size.to_string()) || is_stated(name, &format!("{size} bytes")), "{name} is {size}");
    }
    for (name, time) in times {
        let spellings = [format!("{} s", time.as_secs_f64()), format!("{} ms", time.as_millis())];
        assert!(spellings.iter().any(|value| is_stated(name, value)), "{name} is {time:?}");
    }
}

#[test]
fn cases_exist() {
    let mut command = Command::new(env!("CARGO_BIN_EXE_rucx-gtest"));
    let listed = command.args(["--gtest_list_tests", "--gtest_filter=*"]).output().unwrap().stdout;
    let (listed, mut suite, mut known) = (String::from_utf8(listed).unwrap(), "", Vec::new());
    for line in listed.lines() {
        match line.split_once('/') {
            Some((_, name)) => suite = name.trim_end_matches('.'),
            None => known.extend([suite.to_owned(), format!("{suite}.{}", line.trim())]),
        }
    }
    let page = read("docs/reliability.md");
    for name in quoted(&page).filter(|name| name.starts_with('.') || name.contains("_test")) {
        // A name that begins with a dot is of the suite before it.
        suite = name.split('.').next().filter(|own| !own.is_empty()).unwrap_or(suite);
        let whole = if name.starts_with('.') { format!("{suite}{name}") } else { name.to_owned() };
        assert!(known.contains(&whole), "there is no {whole}");
    }
}

#[test]
fn messages_are_in_the_source() {
    fn gather(path: &Path) -> String {
        match fs::read_dir(path) {
            Ok(entries) => entries.map(|entry| gather(&entry.unwrap().path())).collect(),
            Err(_) => fs::read_to_string(path).unwrap(),
        }
    }
    let root = Path::new(env!("CARGO_MANIFEST_DIR")).join("..");
    let system = [libc::ECONNREFUSED, libc::ECONNRESET].map(|code| std::io::Error::from_raw_os_error(code).to_string());
    let source = ["ucs/src", "uct/src", "ucp/src"].map(|folder| gather(&root.join(folder))).concat() + &system.concat();
    let page = read("docs/troubleshooting.md");
    let messages: Vec<_> = page
        .lines()
        .filter_map(|row| row.strip_prefix("| `"))
        .flat_map(|row| {
            let cell = row.split(" | ").next().unwrap();
            cell.split('`').step_by(2).filter(|part| !part.is_empty())
        })
        .collect();
    assert!(messages.len() > 30);
    messages.iter().for_each(|message| assert!(source.contains(message), "nothing says {message:?}"));
}
