//! UCP's headers: a bare transport interface says anything at all to a worker that is in use.
#![no_main]

use std::sync::LazyLock;

use arbitrary::Arbitrary;
use fuzz::calls::{Call, REGION, User};
use fuzz::{Damage, Len};
use uct::raw::RawMemoryDomain;
use uct::{Access, Event, Interface, MemoryDomain, Region, Transport};

#[derive(Arbitrary, Debug)]
enum Step {
    Call(Call),
    Say(u8, Vec<Piece>),
    /// A frame of a put or a get on a GPU region: its kind, whether we began that, and its number.
    SayOfFlow(u8, bool, u8, Vec<Piece>),
    /// Says a recent frame of the worker's back to it, which makes any header valid.
    Echo(u8, Option<(u8, u8)>),
    /// Opens another connection, with the worker's own introduction, and speaks on that.
    Reconnect(Damage),
}

#[derive(Arbitrary, Debug)]
enum Piece {
    Byte(u8),
    Small(Len),
    Word(u64),
    /// A word of a recent frame of the worker's, such as a request's id.
    Heard(u8, u8),
    Fill(Len),
}

const GPU_FRAME: u8 = 96;

static PEER: LazyLock<(MemoryDomain, Region)> = LazyLock::new(|| {
    let domain = MemoryDomain::new(fuzz::closed_world()).unwrap();
    (domain.clone(), domain.register(vec![0; REGION], Access::all()).unwrap())
});

libfuzzer_sys::fuzz_target!(|input: (bool, Vec<Step>)| {
    let (is_on_gpu, steps) = input;
    let mut peer = Interface::builder(&PEER.0, Transport::InProcess).open().unwrap();
    let mut user = User::default();
    // Host buffers reach a GPU region with no driver on this side.
    let key = if is_on_gpu {
        PEER.0.pack_foreign_key(1, 0, REGION as u64, Access::READ | Access::WRITE)
    } else {
        PEER.1.pack_key()
    };
    user.connect(&peer.address(), &key);
    let (mut wire, mut greeting, mut heard) = (None, Vec::new(), Vec::<(u8, Vec<u8>)>::new());
    for step in steps.iter().take(200) {
        peer.progress(|_, event| match event {
            Event::Accepted { endpoint, introduction, .. } => {
                (wire, greeting) = (Some(endpoint), introduction.to_vec())
            }
            Event::Message { id, bytes, .. } => heard.push((id, bytes.to_vec())),
            _ => {}
        });
        let recent = |back: u8| heard.iter().nth_back(usize::from(back % 8));
        let pack = |piece: &Piece| match *piece {
            Piece::Byte(byte) => vec![byte],
            Piece::Small(len) => len.get().to_le_bytes().to_vec(),
            Piece::Word(word) => word.to_le_bytes().to_vec(),
            Piece::Heard(back, word) => {
                let word = recent(back).and_then(|(_, bytes)| bytes.chunks(8).nth(usize::from(word % 8)));
                word.unwrap_or(&[0; 8]).to_vec()
            }
            Piece::Fill(len) => vec![0; len.get()],
        };
        let join = |pieces: &[Piece]| pieces.iter().take(12).map(pack).collect::<Vec<_>>().concat();
        let (id, bytes) = match step {
            Step::Call(call) => {
                user.call(call);
                continue;
            }
            Step::Reconnect(damage) => {
                wire = peer.connect(&user.worker.address(), &damage.done_to(&greeting)).ok().or(wire);
                continue;
            }
            Step::Echo(back, flip) => {
                let (id, mut bytes) = recent(*back).cloned().unwrap_or_default();
                _ = flip.map(|(at, bits)| bytes.get_mut(usize::from(at)).map(|byte| *byte ^= bits));
                (id, bytes)
            }
            Step::Say(id, pieces) => (id % 64, join(pieces)),
            Step::SayOfFlow(kind, is_ours, number, pieces) => {
                (GPU_FRAME, [vec![kind % 9, u8::from(*is_ours), number % 4, 0, 0, 0, 0, 0], join(pieces)].concat())
            }
        };
        _ = peer.am_zcopy(wire.unwrap(), id, &[], &bytes[..], None);
    }
    user.finish();
});
