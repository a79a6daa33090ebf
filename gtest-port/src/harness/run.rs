//! What a case is told: its transport, settings, seed and scale.

use std::fmt::Display;

use fastrand::Rng;
use uct::{MemoryDomain, Result, Settings, Transport};

use super::options::Options;
use super::process::SKIPPED;

/// One run of a case.
#[derive(Clone)]
pub struct Run {
    /// The transport under test.
    pub transport: Transport,
    settings: Settings,
    pub(super) options: Options,
}

/// The transports that this build and machine can test.
pub(super) fn transports() -> Result<Vec<Transport>> {
    let verbs = verbs_device()?.map(|_| Transport::Verbs);
    Ok([Transport::InProcess, Transport::Shm, Transport::Tcp, Transport::Sim].into_iter().chain(verbs).collect())
}

fn verbs_device() -> Result<Option<String>> {
    let devices = MemoryDomain::new(Settings::from_env()?.with("UCX_TLS", "verbs")?)?.devices()?;
    Ok(devices.into_iter().next().map(|device| device.name))
}

impl Run {
    pub(super) fn new(transport: Transport, options: &Options) -> Result<Self> {
        let verbs = if transport == Transport::Verbs { verbs_device()? } else { None };
        let settings = Settings::from_env()?
            .with("UCX_TLS", transport.name())?
            .with("UCX_NET_DEVICES", &verbs.map_or("lo".to_owned(), |device| format!("lo,{device}")))?
            .with("RUCX_SIM_SEED", &options.seed.to_string())?;
        Ok(Self { transport, settings, options: options.clone() })
    }

    /// The environment's settings, confined to the transport under test and to loopback.
    pub fn settings(&self) -> Settings {
        // The first call decides the level, so a case can choose it.
        self.settings.log_to_stderr();
        self.settings.clone()
    }

    /// The same run with one setting changed.
    #[track_caller]
    pub fn with(&self, name: &str, value: &str) -> Self {
        Self { settings: self.settings.clone().with(name, value).unwrap(), ..self.clone() }
    }

    /// The same run with TCP over IPv6 only.
    pub fn over_ipv6(&self) -> Self {
        if let Err(error) = std::net::TcpListener::bind("[::1]:0") {
            self.skip(format_args!("this machine has no IPv6 loopback address: {error}"));
        }
        self.with("UCX_TCP_AF_PRIO", "inet6")
    }

    /// A number of repetitions, scaled by `--scale`. It is at least 2.
    pub fn count(&self, full: usize) -> usize {
        ((full as f64 * self.options.scale) as usize).max(2)
    }

    /// `full` under `--full`, and otherwise `quick`.
    pub fn size<T>(&self, quick: T, full: T) -> T {
        if self.options.full { full } else { quick }
    }

    /// A generator that depends only on the run's seed and `stream`, and so is the same in every process of a case.
    pub fn rng(&self, stream: u64) -> Rng {
        Rng::with_seed(Rng::with_seed(self.options.seed).u64(..) ^ stream)
    }

    /// Ends the case because the machine lacks something. With `CI=true` that is a failure.
    pub fn skip(&self, why: impl Display) -> ! {
        assert!(std::env::var("CI").as_deref() != Ok("true"), "CI may not skip a case: {why}");
        eprintln!("{why}");
        std::process::exit(SKIPPED)
    }
}
