//! The part of a domain that lets peers reach its regions. Each region keeps it alive.

use std::any::Any;
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, Mutex, OnceLock};

use ucs::{AsyncContext, Result, Settings, lock};

use super::arena::Arena;
use super::file::{Description, Source};
use super::gates::Gates;
use super::listing::Published;
use super::pins::Devices;
use super::sharing::FileServer;
use super::table::Table;
use crate::acceptor::Acceptor;

pub(super) struct Exports {
    id: u64,
    events: AsyncContext,
    table: Table,
    arena: Arc<Arena>,
    /// Opened with the first allocated region.
    file_server: Mutex<Option<Acceptor>>,
    /// Whether local peers may map regions, and whether they may attach to them.
    is_local: bool,
    allows_attach: bool,
    /// Made with the first key to a region that they may attach to.
    gates: OnceLock<Arc<Gates>>,
    devices: OnceLock<Box<dyn Devices>>,
    /// Whether peers may reach regions by way of a processor. Relaxed throughout: a hint, on which only speed depends.
    has_processor_access: AtomicBool,
}

impl Exports {
    pub fn new(settings: &Settings, events: AsyncContext) -> Result<Arc<Self>> {
        Ok(Arc::new(Self {
            id: ucs::random()?,
            events,
            table: Table::default(),
            arena: Arc::default(),
            file_server: Mutex::default(),
            // `self` reaches the regions of this process's other domains as `shm` does.
            is_local: ["shm", "self"].iter().any(|name| settings.transports().allows(name)),
            allows_attach: settings.transports().allows("shm") && *settings.shm_cma(),
            gates: OnceLock::new(),
            devices: OnceLock::new(),
            has_processor_access: AtomicBool::new(false),
        }))
    }

    pub fn id(&self) -> u64 {
        self.id
    }

    pub fn events(&self) -> &AsyncContext {
        &self.events
    }

    pub fn is_inherited(&self) -> bool {
        self.events.is_inherited()
    }

    pub fn table(&self) -> &Table {
        &self.table
    }

    pub fn arena(&self) -> &Arena {
        &self.arena
    }

    pub fn allows_attach(&self) -> bool {
        self.allows_attach
    }

    /// Makes the record of a region that was not allocated, if local peers could use one. Without it they send messages.
    pub fn publish(&self, token: u64, description: Description) -> Option<Published> {
        let report = |error: &std::io::Error| tracing::info!("local peers will reach a region by message: {error}");
        if self.gates.get().is_none() && self.allows_attach {
            // Those of a thread that comes second are dropped.
            _ = Gates::new(&self.arena).inspect_err(report).map(|gates| self.gates.set(Arc::new(gates)));
        }
        let gates = self.gates.get();
        if gates.is_none() && !(self.is_local && matches!(description.source, Source::Sealed(_))) {
            return None;
        }
        let entry = self.arena.publish(token, description).inspect_err(report).ok()?;
        Some(Published { entry, token, gates: gates.cloned() })
    }

    #[inline]
    pub fn gates(&self) -> Option<&Gates> {
        self.gates.get().map(|gates| &**gates)
    }

    /// Starts to hand the arena's files to local peers, unless it has.
    pub fn serve_files(&self, listen: impl FnOnce(FileServer) -> Result<Acceptor>) -> Result<()> {
        let mut server = lock(&self.file_server);
        if server.is_none() && self.is_local {
            *server = Some(listen(FileServer(self.arena.clone()))?);
        }
        Ok(())
    }

    pub fn devices(&self) -> Option<&dyn Devices> {
        self.devices.get().map(|devices| &**devices)
    }

    pub fn devices_or_default<D: Devices + Default>(&self) -> &D {
        let devices: &dyn Any = &**self.devices.get_or_init(|| Box::new(D::default()));
        devices.downcast_ref().expect("only one transport registers memory")
    }

    pub fn note_processor_access(&self) {
        self.has_processor_access.store(true, Ordering::Relaxed);
    }

    /// Whether a new region's 64-bit atomics should be left to the device: it is the only way in, and they would not
    /// be atomic with a processor's.
    pub fn confines_atomics(&self) -> bool {
        !self.has_processor_access.load(Ordering::Relaxed) && self.devices().is_some_and(Devices::has_private_atomics)
    }
}
