//! Long reads and writes over several ports. `docs/rails.md` is the guide to it.
//!
//! A link's own queue pair keeps its frames, atomics and short requests. For long transfers either side may dial *rails*: a
//! further queue pair on each of its ports, the first included, which carries only its own reads and writes.
//!
//! Each module uses only those in the rows below its own.
//!
//! | Modules | Job |
//! |---|---|
//! | `link` | The rails of one link, and the transfers on them |
//! | `set_up` | The notes that connect a rail, and the queue pairs that the peer's rails end in |
//! | `ports` | An interface's ports, and their completion queues |
//! | `slices`, `loan_keys` | Cutting a transfer, and the keys of lent regions for further ports |

#[allow(unsafe_code)]
mod link;
mod loan_keys;
mod ports;
mod set_up;
mod slices;

pub(super) use self::link::{Keys, Rails, Transfer};
pub(super) use self::loan_keys::{LoanKeys, RegionKeys};
pub(super) use self::ports::{MOST_PORTS, RailPort, RailQueues};
pub(super) use self::set_up::{ANSWER, Answer, DIAL, REFUSAL, RailSetUp};
pub(super) use self::slices::overlap;
