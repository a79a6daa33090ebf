//! Every case of `rucx-gtest`, as a test of `cargo test`.

use std::process::{Command, ExitCode};

use libtest_mimic::{Arguments, Completion, Failed, Trial};

fn gtest(flag: &str) -> Result<String, Failed> {
    // A fixed seed unless one is asked for, so that a failure comes back.
    let seed = std::env::var_os("GTEST_RANDOM_SEED").unwrap_or("1".into());
    let mut command = Command::new(env!("CARGO_BIN_EXE_rucx-gtest"));
    command.args([flag, "--gtest_brief"]).env("GTEST_RANDOM_SEED", seed).env_remove("GTEST_OUTPUT");
    let output = command.output()?;
    let text = String::from_utf8_lossy(&[output.stdout, output.stderr].concat()).into_owned();
    if output.status.success() { Ok(text) } else { Err(text.into()) }
}

fn run(name: &str) -> Result<Completion, Failed> {
    let output = gtest(&format!("--gtest_filter={name}"))?;
    Ok(match output.split_once("[  SKIPPED ]") {
        Some((before, _)) => Completion::ignored_with(before.lines().last().unwrap_or_default()),
        None => Completion::Completed,
    })
}

fn main() -> ExitCode {
    let (mut suite, mut trials) = ("", Vec::new());
    let list = gtest("--gtest_list_tests").expect("the cases can be listed");
    for line in list.lines() {
        match line.strip_prefix("  ").map(|case| format!("{suite}{case}")) {
            Some(name) => trials.push(Trial::ignorable_test(name.clone(), move || run(&name))),
            None => suite = line,
        }
    }
    libtest_mimic::run(&Arguments::from_args(), trials).exit_code()
}
