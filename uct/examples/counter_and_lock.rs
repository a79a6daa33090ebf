//! UCT alone: clients draw tickets from a remote counter, and take a remote lock to update a balance by get and put.
//! The argument names the transport (default `shm`). The memory's owner makes no call meanwhile.

use uct::{
    Access, Address, Atomic, Endpoint, Event, Interface, MemoryDomain, Operations, RemoteKey, Reply, Result, Settings,
    Status, Token, Transport,
};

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

/// It has one operation under way at a time, so one token will do.
const TOKEN: Token = Token(0);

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
    fn run(mut self, id: u64) -> Result<Vec<u64>> {
        let round = |_| {
            let ticket = self.atomic(Atomic::add(1u64), COUNTER)?;
            while self.atomic(Atomic::compare_swap(0, id), LOCK)? != 0 {
                std::thread::yield_now();
            }
            let balance = (self.get(BALANCE)? + ticket).to_ne_bytes();
            self.start(|to, endpoint, key| to.put_short(endpoint, &balance, key, BALANCE, None).map(drop))?;
            // The next holder must see the put.
            self.start(|to, endpoint, _| to.fence(endpoint))?;
            assert_eq!(self.atomic(Atomic::swap(0u64), LOCK)?, id, "nobody else took the lock");
            Ok(ticket)
        };
        (0..ROUNDS).map(round).collect()
    }

    fn atomic(&mut self, atomic: Atomic, offset: u64) -> Result<u64> {
        match self.start(|to, endpoint, key| to.atomic_fetch(endpoint, atomic, key, offset, TOKEN))? {
            Status::Done(previous) => Ok(previous),
            Status::InProgress => self.answer(),
        }
    }

    fn get(&mut self, offset: u64) -> Result<u64> {
        let mut word = [0; 8];
        match self.start(|to, endpoint, key| to.get_short(endpoint, &mut word, key, offset, TOKEN))? {
            Status::Done(()) => Ok(u64::from_ne_bytes(word)),
            Status::InProgress => self.answer(),
        }
    }

    /// Starts an operation, as soon as there is room for it.
    fn start<T>(&mut self, mut call: impl FnMut(&mut Operations, Endpoint, &RemoteKey) -> Result<T>) -> Result<T> {
        loop {
            match call(&mut self.interface, self.endpoint, &self.key) {
                Err(error) if error.would_block() => self.interface.sleep(None)?,
                result => return result,
            }
            self.interface.progress(|_, _| {});
        }
    }

    /// Sleeps until the operation under way has brought its word.
    fn answer(&mut self) -> Result<u64> {
        let mut answer = None;
        loop {
            self.interface.progress(|_, event| {
                if let Event::Completed { result, .. } = event {
                    answer = Some(result.map(|reply| match reply {
                        Reply::Value(previous) => previous,
                        Reply::Data(bytes) => u64::from_ne_bytes(bytes.try_into().expect("a word was asked for")),
                        _ => unreachable!("only gets and atomics have a token"),
                    }));
                }
            });
            match answer {
                Some(answer) => return answer,
                None => self.interface.sleep(None)?,
            }
        }
    }
}
