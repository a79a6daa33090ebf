//! UCT alone: a message, a put, a fence and a get between two interfaces, on the transport named (default `shm`).

use uct::{Access, Address, Event, Interface, MemoryDomain, Reply, Result, Settings, Status, Token};

const GREETING: u8 = 1;

fn main() -> Result<()> {
    let transport = std::env::args().nth(1).as_deref().unwrap_or("shm").parse()?;
    let domain = MemoryDomain::new(Settings::from_env()?)?;

    // The target's thread answers one-sided operations, so the target makes no calls for them.
    let target = Interface::builder(&domain, transport).wakeup(true).open()?.serve()?;
    let region = domain.register(vec![0; 16], Access::READ | Access::WRITE)?;
    let (address, key) = (target.lock().address().to_bytes(), region.pack_key());

    let mut initiator = Interface::builder(&domain, transport).wakeup(true).open()?;
    let endpoint = initiator.connect(&Address::from_bytes(&address)?, &[])?;
    let key = initiator.unpack_key(endpoint, &key)?;

    // Pending sends go in order, each as soon as there is room.
    initiator.add_pending(endpoint, move |to| to.am_short(endpoint, GREETING, 0, "hello", None).map(drop))?;
    let put_key = key.clone();
    initiator.add_pending(endpoint, move |to| to.put_short(endpoint, "far memory", &put_key, 0, None).map(drop))?;
    initiator.add_pending(endpoint, move |to| to.fence(endpoint))?;
    initiator.add_pending(endpoint, move |to| {
        let status = to.get_short(endpoint, &mut [0; 10], &key, 0, Token(1))?;
        assert_eq!(status, Status::InProgress, "registered memory is reached by message");
        Ok(())
    })?;

    let mut fetched = None;
    while fetched.is_none() {
        initiator.sleep(None)?;
        initiator.progress(|_, event| match event {
            Event::Completed { result: Ok(Reply::Data(bytes)), .. } => fetched = Some(Ok(bytes.to_vec())),
            Event::Ended { error, .. } | Event::Completed { result: Err(error), .. } => fetched = Some(Err(error)),
            _ => {}
        });
    }
    let fetched = fetched.transpose()?.unwrap_or_default();
    println!("{transport}: got back {:?}", String::from_utf8_lossy(&fetched));
    assert_eq!(fetched, b"far memory");

    target.lock().progress(|_, event| {
        if let Event::Message { id: GREETING, bytes, .. } = event {
            println!("{transport}: the target was told {:?}", String::from_utf8_lossy(&bytes[8..]));
        }
    });
    Ok(())
}
