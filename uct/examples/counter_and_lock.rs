//! UCT alone: clients draw tickets from a remote counter, and take a remote lock to update a balance by get and put.
//! The argument names the transport (default `shm`). The memory's owner makes no call meanwhile.

use uct::{Access, Address, Atomic, Endpoint, Interface, MemoryDomain, RemoteKey, Result, Settings, Transport};

/// Offsets of the region's three words.
const COUNTER: u64 = 0;
const LOCK: u64 = 8;
const BALANCE: u64 = 16;

const CLIENTS: u64 = 3;
const ROUNDS: u64 = 200;

fn main() -> Result<()> {
    let transport = std::env::args().nth(1).as_deref().unwrap_or("shm").parse()?;
    let domain = MemoryDomain::new(Settings::from_env()?)?;
    // On shm the clients map this. On TCP the interface's own thread answers them.
    let region = domain.allocate(24, Access::READ | Access::WRITE | Access::ATOMIC)?;
    let owner = Interface::builder(&domain, transport).wakeup(true).open()?.serve()?;
    let (address, key) = (&owner.lock().address(), &region.pack_key());

    let tickets = std::thread::scope(|scope| {
        let start = |id| scope.spawn(move || Client::connect(transport, address, key)?.run(id));
        let clients: Vec<_> = (1..=CLIENTS).map(start).collect();
        clients.into_iter().map(|client| client.join().expect("no client panics")).collect::<Result<Vec<_>>>()
    })?;

    let mut tickets = tickets.concat();
    tickets.sort_unstable();
    assert!(tickets.iter().copied().eq(0..CLIENTS * ROUNDS), "each ticket is drawn once");
    let mut balance = [0; 8];
    region.read(BALANCE as usize, &mut balance)?;
    assert_eq!(u64::from_ne_bytes(balance), tickets.iter().sum(), "the lock let no update be lost");
    println!("{transport}: {} tickets, and a balance of {}", tickets.len(), u64::from_ne_bytes(balance));
    Ok(())
}

struct Client {
    interface: Interface,
    endpoint: Endpoint,
    key: RemoteKey,
}

impl Client {
    fn connect(transport: Transport, address: &Address, key: &[u8]) -> Result<Self> {
        let domain = MemoryDomain::new(Settings::from_env()?)?;
        let mut interface = Interface::builder(&domain, transport).wakeup(true).open()?;
        let endpoint = interface.connect(address, &[])?;
        Ok(Self { key: interface.unpack_key(endpoint, key)?, interface, endpoint })
    }

    /// Adds each ticket that it draws to the balance.
    fn run(self, id: u64) -> Result<Vec<u64>> {
        let Self { mut interface, endpoint, key } = self;
        let round = |_| {
            let ticket = interface.atomic_blocking(endpoint, Atomic::add(1u64), &key, COUNTER)?;
            while interface.atomic_blocking(endpoint, Atomic::compare_swap(0, id), &key, LOCK)? != 0 {
                std::thread::yield_now();
            }
            let mut balance = [0; 8];
            interface.get_blocking(endpoint, &mut balance, &key, BALANCE)?;
            interface.put_blocking(endpoint, &(u64::from_ne_bytes(balance) + ticket).to_ne_bytes(), &key, BALANCE)?;
            // The next holder must see the put.
            interface.flush_blocking(endpoint)?;
            assert_eq!(
                interface.atomic_blocking(endpoint, Atomic::swap(0u64), &key, LOCK)?,
                id,
                "nobody else took the lock"
            );
            Ok(ticket)
        };
        (0..ROUNDS).map(round).collect()
    }
}
