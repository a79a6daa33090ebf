//! Prints what this build of rucx can do on this machine, and how it is set.

use std::io::{Write, stderr, stdout};
use std::process::ExitCode;

use anyhow::{Result, ensure};
use clap::Parser;
use rustix::process::{Resource, getrlimit};
use serde_json::{Value, json};
use ucp::{Context, Memory, Settings};
use uct::{Attributes, Cost, Interface, Limits, MemoryDomain, Transport};

const JSON_VERSION: u32 = 1;
const VERSION: &str = env!("CARGO_PKG_VERSION");

/// Shows rucx's version, transports, protocols and settings. With no flag it shows them all.
#[derive(Parser)]
#[command(name = "rucx-info", args_override_self = true)]
struct Options {
    /// The version
    #[arg(short = 'v', long)]
    version: bool,
    /// Transports and devices, with their capabilities, limits and costs, and GPUs
    #[arg(short = 'd', long)]
    devices: bool,
    /// The protocol that an endpoint on each transport gets for each size
    #[arg(short = 'e', long)]
    protocols: bool,
    /// Settings, as they are now
    #[arg(short = 'c', long)]
    settings: bool,
    /// Settings, each with its meaning and default
    #[arg(short = 'f', long)]
    full: bool,
    /// For each RDMA port, whether it is usable and, if not, what to do. Fails if none is
    #[arg(long)]
    check: bool,
    /// One JSON object in place of text
    #[arg(long)]
    json: bool,
}

/// One part of the output, in both forms.
struct Section {
    key: &'static str,
    text: String,
    json: Value,
}

impl Section {
    fn list(key: &'static str, items: impl Iterator<Item = (String, Value)>) -> Self {
        let (text, json): (String, Vec<_>) = items.unzip();
        Self { key, text, json: json.into() }
    }
}

fn main() -> ExitCode {
    match print(&Options::parse()) {
        Ok(()) => ExitCode::SUCCESS,
        Err(error) => {
            _ = writeln!(stderr(), "rucx-info: {error:#}");
            ExitCode::FAILURE
        }
    }
}

fn print(options: &Options) -> Result<()> {
    let all =
        !(options.version || options.devices || options.protocols || options.settings || options.full || options.check);
    let settings = Settings::from_files_and_env()?;
    settings.log_to_stderr();
    let mut sections = Vec::new();
    if all || options.version {
        let text = format!("# Library version: {VERSION}\n");
        sections.push(Section { key: "library_version", text, json: VERSION.into() });
    }
    if all || options.devices {
        sections.extend([devices(&settings)?, gpus(&settings)]);
    }
    if all || options.protocols {
        sections.push(protocols(&settings)?);
    }
    if all || options.settings || options.full {
        sections.push(describe_settings(&settings, all || options.full));
    }
    let is_usable = |ports: &Section| ports.json.as_array().into_iter().flatten().any(|port| port["usable"] == true);
    let checked = options.check.then(|| check_ports(&settings)).transpose()?;
    let passes = checked.as_ref().is_none_or(is_usable);
    sections.extend(checked);
    if options.json {
        let fields = sections.into_iter().map(|section| (section.key, section.json));
        let object: Value = fields.chain([("version", JSON_VERSION.into())]).collect();
        writeln!(stdout(), "{object:#}")?;
    } else {
        write!(stdout(), "{}", sections.into_iter().map(|section| section.text).collect::<Vec<_>>().join("\n"))?;
    }
    ensure!(passes, "no RDMA port is usable");
    Ok(())
}

fn check_ports(settings: &Settings) -> Result<Section> {
    let ports = uct::raw::describe_rdma_ports(settings);
    if ports.is_empty() {
        let text =
            "The kernel lists no RDMA device. If there is an adapter, load its driver and the module ib_uverbs.\n";
        return Ok(Section { key: "ports", text: text.to_owned(), json: json!([]) });
    }
    let domain = MemoryDomain::new(settings.clone())?;
    let allowed = domain.devices()?;
    let try_port = |name: &str, network: uct::Result<String>| {
        let network = network.map_err(|error| error.cause().to_owned())?;
        if !allowed.iter().any(|device| device.transport == Transport::Verbs && device.name == name) {
            return Err("UCX_TLS or UCX_NET_DEVICES leaves it out".to_owned());
        }
        Interface::builder(&domain, Transport::Verbs).device(name).open().map_err(|error| error.cause().to_owned())?;
        Ok(match getrlimit(Resource::Memlock).current {
            Some(limit) => format!("{network}; ulimit -l is {} KiB, and a job should have it unlimited", limit >> 10),
            None => network,
        })
    };
    let describe = |(name, network): (String, _)| {
        let outcome = try_port(&name, network);
        let verdict = if outcome.is_ok() { "usable" } else { "not usable" };
        let (Ok(detail) | Err(detail)) = &outcome;
        (format!("{name}: {verdict}: {detail}\n"), json!({ "port": name, "usable": outcome.is_ok(), "detail": detail }))
    };
    Ok(Section::list("ports", ports.into_iter().map(describe)))
}

fn devices(settings: &Settings) -> Result<Section> {
    let domain = MemoryDomain::new(settings.clone())?;
    let describe = |device: uct::Device| {
        let opened = Interface::builder(&domain, device.transport).device(&device.name).wakeup(true).open();
        let (text, mut json) = match opened {
            Ok(interface) => describe_attributes(interface.attributes()),
            Err(error) => (line("cannot be opened", &error), json!({ "error": error.to_string() })),
        };
        (json["transport"], json["device"]) = (device.transport.name().into(), device.name.as_str().into());
        (format!("#\n{}{}{text}", line("Transport", device.transport), line("Device", &device.name)), json)
    };
    Ok(Section::list("devices", domain.devices()?.into_iter().map(describe)))
}

fn gpus(settings: &Settings) -> Section {
    let names = if settings.cuda() { ucp::raw::gpus() } else { Ok(Vec::new()) };
    let describe = |(ordinal, name): (usize, &String)| {
        (line(&format!("GPU {ordinal}"), name), json!({ "ordinal": ordinal, "name": name }))
    };
    let mut section = Section::list("gpus", names.iter().flatten().enumerate().map(describe));
    if section.text.is_empty() {
        section.text = line("No GPU", names.as_ref().map_or_else(ucp::Error::cause, |_| "UCX_TLS leaves out cuda"));
    }
    section
}

fn line(name: &str, value: impl std::fmt::Display) -> String {
    format!("# {name:>18}: {value}\n")
}

fn describe_attributes(attributes: &Attributes) -> (String, Value) {
    let capabilities: Vec<_> = attributes.capabilities.iter_names().map(|(name, _)| name.to_lowercase()).collect();
    let mut text =
        line("capabilities", capabilities.join(" ")) + &line("latency", format!("{} ns", attributes.latency));
    let mut json = json!({ "capabilities": capabilities, "latency_ns": attributes.latency });
    for (key, name, limits) in [("am", "active messages", attributes.am), ("rma", "put and get", attributes.rma)] {
        let Limits { short, bcopy, zcopy, .. } = limits;
        let zcopy = Some(zcopy).filter(|&zcopy| zcopy < isize::MAX as usize);
        let shown = zcopy.map_or("of any length".to_owned(), |zcopy| format!("<= {zcopy}"));
        text += &line(name, format!("short <= {short}, bcopy <= {bcopy}, zcopy {shown}"));
        json["limits"][key] = json!({ "short": short, "bcopy": bcopy, "zcopy": zcopy });
    }
    for (name, cost) in
        [("message", Some(attributes.message)), ("pull", attributes.pull), ("mapped", attributes.mapped)]
    {
        if let Some(Cost { fixed, per_byte, .. }) = cost {
            text += &line(&format!("{name} cost"), format!("{fixed} ns + {per_byte} ns a byte"));
            json["costs"][name] = json!({ "fixed_ns": fixed, "per_byte_ns": per_byte });
        }
    }
    (text, json)
}

fn protocols(settings: &Settings) -> Result<Section> {
    let worker = Context::new(settings.clone())?.worker().build()?;
    let tables = worker.transports().map(|(attributes, table)| {
        let rows = Memory::ALL.iter().flat_map(|&memory| {
            table.rows(memory).map(move |(sizes, protocol)| {
                let last = Some(*sizes.end()).filter(|&last| last < usize::MAX);
                json!({ "buffer": memory.name(), "first": sizes.start(), "last": last, "protocol": protocol.name() })
            })
        });
        let text: String = table.to_string().lines().map(|row| format!("#   {row}\n")).collect();
        let json = json!({ "transport": attributes.transport.name(), "rows": rows.collect::<Value>() });
        (format!("#\n# Protocols on {}\n{text}", attributes.transport), json)
    });
    Ok(Section::list("protocols", tables))
}

fn describe_settings(settings: &Settings, full: bool) -> Section {
    let describe = |&ucs::settings::Description { name, default, meaning, .. }: &_| {
        let value = settings.get(name).unwrap_or(default);
        let shown = if default.is_empty() { "unset" } else { default };
        let comment = if full { format!("#\n# {meaning}\n# Default: {shown}\n#\n") } else { String::new() };
        let json = json!({ "name": name, "value": value, "default": default, "meaning": meaning });
        (format!("{comment}{name}={}\n", value.replace(char::is_control, " ")), json)
    };
    Section::list("settings", Settings::ALL.iter().map(describe))
}
