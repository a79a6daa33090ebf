//! One run of a program that takes `ucx_perftest`'s command line.

use std::net::TcpListener;
use std::path::Path;
use std::process::{Child, Command, Stdio};
use std::time::{Duration, Instant};

use anyhow::{Context, Result, bail, ensure};

use crate::common::two_cpus;

const PATIENCE: Duration = Duration::from_secs(60);

/// A process that is killed when dropped.
struct Running(Child);

impl Drop for Running {
    fn drop(&mut self) {
        _ = self.0.kill();
        _ = self.0.wait();
    }
}

/// Looks seldom enough to leave both cores to the test.
fn wait_for(what: &str, period: Duration, mut is_so: impl FnMut() -> Result<bool>) -> Result<()> {
    let started = Instant::now();
    while !is_so()? {
        ensure!(started.elapsed() < PATIENCE, "{what} within {PATIENCE:?}");
        std::thread::sleep(period);
    }
    Ok(())
}

/// To connect would use up the server, which serves one client.
fn is_listening(port: u16) -> bool {
    let tables =
        ["/proc/net/tcp", "/proc/net/tcp6"].map(|path| std::fs::read_to_string(path).unwrap_or_default()).concat();
    tables
        .lines()
        .map(|line| Vec::from_iter(line.split_whitespace()))
        .any(|fields| matches!(fields[..], [_, local, _, "0A", ..] if local.ends_with(&format!(":{port:04X}"))))
}

/// The messages a second between a server and a client, each on a CPU of its own.
pub fn message_rate(program: &Path, transports: &str, flags: &str) -> Result<f64> {
    let (port, cpus) = (TcpListener::bind("127.0.0.1:0")?.local_addr()?.port(), two_cpus()?);
    let start = |address: Option<&str>, cpu: usize, output: fn() -> Stdio| {
        let mut command = Command::new(program);
        command.args(address).args(format!("-c {cpu} -p {port} -f -v {flags}").split_whitespace());
        command.env("UCX_TLS", transports).env("UCX_NET_DEVICES", "lo").stdout(output()).stderr(output());
        command.spawn().map(Running).with_context(|| format!("starting {}", program.display()))
    };
    let mut server = start(None, cpus[0], Stdio::null)?;
    wait_for("the server did not listen", Duration::from_millis(5), || match server.0.try_wait()? {
        Some(status) => bail!("the server of {} {flags} ended: {status}", program.display()),
        None => Ok(is_listening(port)),
    })?;
    let mut client = start(Some("127.0.0.1"), cpus[1], Stdio::piped)?;
    wait_for("the client did not end", Duration::from_millis(25), || Ok(client.0.try_wait()?.is_some()))?;
    let output = std::io::read_to_string(client.0.stdout.take().context("no pipe")?)?;
    let complaints = std::io::read_to_string(client.0.stderr.take().context("no pipe")?)?;
    let rate = output.lines().rev().find_map(|row| row.rsplit_once(',')?.1.trim().parse().ok());
    let succeeded = client.0.wait()?.success();
    rate.filter(|_| succeeded).with_context(|| format!("{} {flags} failed: {}", program.display(), complaints.trim()))
}
