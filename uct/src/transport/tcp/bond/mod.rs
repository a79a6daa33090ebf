//! A link over several connections, which outlives any of them. `docs/rails.md` is the guide to it.
//!
//! A *bond* carries TCP's frames as one stream of bytes each way. The sender cuts its stream into slices with offsets, and
//! gives each to a *path* that has room: a socket, or a link of an RDMA device. It keeps the bytes until the receiver has
//! consumed them, and sends those of a lost path again on another. The receiver puts the stream together, drops what it
//! has had before, and hands the frames on in order. So nothing above a bond sees a slice, a duplicate or a lost path.
//!
//! Towards a listener that takes no bonds it is *plain*: its one socket carries the streams themselves, with no records.
//!
//! Each module uses only those in the rows below its own.
//!
//! | Modules | Job |
//! |---|---|
//! | `links` | The bonds of one interface, as its driver sees them |
//! | `link`, `devices` | The owner's side of one bond, and the RDMA devices that bonds share |
//! | `shared` | What the owner and the async thread share: the lock, the timer and dialling |
//! | `state` | What is under that lock: the parts below, and the events that pass between them |
//! | `recovery` | What follows when a path is lost |
//! | `striping` | Which path gets which slice |
//! | `path`, `rails` | One connection, and when to dial which |
//! | `streams` | The two streams together, and the counts of what has been consumed |
//! | `incoming`, `outgoing` | Each stream |
//! | `ring`, `splice`, `record`, `terms` | Their memory, writing it with no copy, the bytes on a path, and a bond's settings |

#[allow(unsafe_code)]
mod devices;
#[allow(unsafe_code)]
mod incoming;
mod link;
#[allow(unsafe_code)]
mod links;
#[allow(unsafe_code)]
mod outgoing;
mod path;
mod rails;
mod record;
mod recovery;
#[allow(unsafe_code)]
mod ring;
mod shared;
mod splice;
mod state;
mod streams;
mod striping;
mod terms;

pub(crate) use self::devices::OpenDevices;
pub(super) use self::links::Bonds;
pub(crate) use self::path::Pipe;
pub(crate) use self::shared::{Connected, Dialler, Handle, join};
pub(super) use self::shared::{Pair, is_known};
pub(crate) use self::terms::Terms;
