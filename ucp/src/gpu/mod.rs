//! GPU memory, and what copies it. It knows nothing of protocols. `docs/gpu.md` is the guide.
//!
//! Imports point down this list:
//!
//! | Modules | Job |
//! |---|---|
//! | `region` | Memory that peers reach with a key, and what a context keeps for GPUs |
//! | `memory` | [`GpuBuffer`] |
//! | `export`, `import` | The two sides of a mapping between processes |
//! | `lease` | The socket that stands for one mapping, and the thread that serves it |
//! | `stager`, `admission` | A worker's streams and pinned buffers; ending the copies that use some memory |
//! | `cuda` | All that is CUDA's |
//! | `driver` | What the rest asks of a vendor's driver |

mod admission;
mod cuda;
mod driver;
mod export;
mod import;
mod lease;
mod memory;
mod region;
mod stager;

pub(crate) use self::cuda::{is_installed, is_loaded, loaded, open};
pub(crate) use self::driver::{Copy, Event, Gpu, Stream};
pub(crate) use self::export::{Export, Piece};
pub(crate) use self::import::Import;
pub use self::memory::GpuBuffer;
pub use self::region::GpuRegion;
pub(crate) use self::region::{Exposed, GpuDomain, token_of};
pub(crate) use self::stager::{Pinned, SLOT, Stager, SyncPoint, Way};

/// The way that GPU memory takes on a transport, in words, given why it is staged.
pub(crate) fn describe_way(transport: uct::Transport, staged: Option<&ucs::Error>) -> String {
    match staged {
        Some(why) => format!("staged through pinned host memory: {}", why.cause()),
        None if transport == uct::Transport::Verbs => {
            "RDMA on dmabufs for rendezvous, if the devices take them; staged otherwise".to_owned()
        }
        None => "one copy from GPU to GPU for puts, gets and rendezvous; staged otherwise".to_owned(),
    }
}
