//! `ucx.conf` and `UCX_LOG_FILE`, as the tools see them.

use std::fs;
use std::path::{Path, PathBuf};
use std::process::Command;

/// An installation with a copy of `rucx-info`, a home, a site's folder and a working directory.
struct Tree(PathBuf);

impl Tree {
    fn new(name: &str) -> Self {
        let root = Path::new(env!("CARGO_TARGET_TMPDIR")).join(format!("settings-{name}"));
        _ = fs::remove_dir_all(&root);
        for folder in ["bin", "etc/ucx", "home", "site", "work"] {
            fs::create_dir_all(root.join(folder)).unwrap();
        }
        fs::hard_link(env!("CARGO_BIN_EXE_rucx-info"), root.join("bin/rucx-info")).unwrap();
        Self(root)
    }

    fn write(&self, folder: &str, text: impl AsRef<[u8]>) {
        fs::write(self.0.join(folder).join("ucx.conf"), text).unwrap();
    }

    /// Runs `rucx-info -c`. Returns whether it succeeded, its stdout and its stderr.
    fn info(&self, variables: &[(&str, &str)]) -> (bool, String, String) {
        let mut command = Command::new(self.0.join("bin/rucx-info"));
        command.arg("-c").current_dir(self.0.join("work")).env_clear().envs(variables.iter().copied());
        let output = command.env("HOME", self.0.join("home")).env("UCX_CONFIG_DIR", "../site").output().unwrap();
        (output.status.success(), String::from_utf8(output.stdout).unwrap(), String::from_utf8(output.stderr).unwrap())
    }

    #[track_caller]
    fn assert_shows(&self, variables: &[(&str, &str)], line: &str) {
        let (succeeded, stdout, stderr) = self.info(variables);
        assert!(succeeded && stderr.is_empty() && stdout.lines().any(|shown| shown == line), "{stdout}{stderr}");
    }
}

#[test]
fn each_file_overrides_the_one_before_and_the_environment_all() {
    let tree = Tree::new("order");
    tree.write("etc/ucx", "RUCX_SIM_SEED=9\n");
    tree.assert_shows(&[], "RUCX_SIM_SEED=9");
    for (index, folder) in ["home", "site", "work"].into_iter().enumerate() {
        tree.write(folder, format!("UCX_RNDV_THRESH={index}k\nUCX_RNDV_SCHEME=am\n"));
        tree.assert_shows(&[], &format!("UCX_RNDV_THRESH={index}k"));
    }
    tree.assert_shows(&[], "RUCX_SIM_SEED=9");
    tree.assert_shows(&[("UCX_RNDV_THRESH", "7k")], "UCX_RNDV_THRESH=7k");
    tree.assert_shows(&[("UCX_RNDV_THRESH", "")], "UCX_RNDV_THRESH=auto");
}

#[test]
fn a_file_is_read_as_editors_save_it() {
    let tree = Tree::new("typed");
    let text = b"\xef\xbb\xbf# caf\xe9\r\n[all]\r\nCPU vendor=*\r\n ucx_tls = tcp ; why\r\n[b]\r\nCPU model=none\r\nUCX_TLS=self";
    tree.write("site", text);
    tree.assert_shows(&[], "UCX_TLS=tcp");
}

#[test]
fn a_bad_value_names_its_line_unless_it_is_overridden() {
    let tree = Tree::new("bad");
    tree.write("site", "\nUCX_RNDV_THRESH=big\n");
    let (succeeded, _, stderr) = tree.info(&[]);
    assert!(!succeeded && stderr.contains("site/ucx.conf:2: UCX_RNDV_THRESH=\"big\""), "{stderr}");
    tree.assert_shows(&[("UCX_RNDV_THRESH", "1k")], "UCX_RNDV_THRESH=1k");
}

#[test]
fn what_has_no_effect_gets_one_warning() {
    let tree = Tree::new("warnings");
    tree.write("site", "UCX_TLS tcp\nexport UCX_TLS=tcp\nUCX_NET_DEVICE=lo\nUCX_TLS=self,tpc\n");
    fs::create_dir(tree.0.join("home/ucx.conf")).unwrap();
    let (succeeded, stdout, stderr) = tree.info(&[("UCX_STATS", "y")]);
    let causes = [":1: expected", ":2: EXPORT", "is UCX_NET_DEVICES", "\"tpc\"", "home/ucx.conf", "is RUCX_STATS"];
    assert!(succeeded && stdout.contains("UCX_TLS=self,tpc\n"), "{stdout}{stderr}");
    assert!(stderr.lines().count() == causes.len() && causes.iter().all(|cause| stderr.contains(cause)), "{stderr}");
}

#[test]
fn diagnostics_go_where_the_log_file_says() {
    let tree = Tree::new("log");
    let warn = |file| tree.info(&[("UCX_LOG_FILE", file), ("RUCX_STAT", "y")]);
    for file in ["shared.log", "file:shared.log"] {
        assert_eq!(warn(file).2, "");
    }
    assert_eq!(fs::read_to_string(tree.0.join("work/shared.log")).unwrap().matches("nearest").count(), 2);
    assert!(warn("stderr").2.contains("nearest") && warn("stdout").1.contains("nearest"));
    let (succeeded, _, stderr) = warn("absent/log");
    assert!(succeeded && stderr.contains("absent/log") && stderr.contains("nearest"), "{stderr}");
}

#[test]
fn the_log_files_name_is_filled_in() {
    let tree = Tree::new("names");
    // The shell prints what it expects, and then becomes the tool.
    let script = r#"cpu=$(sed -n 's/^Cpus_allowed_list:\s*\([0-9]*\).*/\1/p' /proc/self/status)
        printf '%s %s %02d ann rucx-info %s %%z 100%% \n' $$ "$(uname -n | cut -d. -f1)" "$cpu" "$(id -u)"
        exec bin/rucx-info -v"#;
    let variables = [("UCX_LOG_FILE", "work/%p %h %c %u %e %i %z 100% %t"), ("LOGNAME", "ann")];
    let output = Command::new("sh").args(["-c", script]).current_dir(&tree.0).envs(variables).output().unwrap();
    let expected = str::from_utf8(&output.stdout).unwrap().lines().next().unwrap();
    let name = fs::read_dir(tree.0.join("work")).unwrap().next().unwrap().unwrap().file_name().into_string().unwrap();
    let time = name.strip_prefix(expected).unwrap_or_else(|| panic!("{name:?} is not {expected:?}"));
    assert_eq!(time.replace(|letter: char| letter.is_ascii_digit(), "0"), "0000-00-00-00-00-00");
}
