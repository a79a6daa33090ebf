//! A runtime for jobs of many processes: ranks, teams, collectives, one-sided access and active
//! messages, on rucx.
//!
//! ```
//! fn main() -> spmd::Result<()> {
//!     let job = spmd::init()?;
//!     let mut count = [1];
//!     job.world().allreduce(&mut count, spmd::op::sum)?;
//!     assert_eq!(count, [job.size()]);
//!     job.finish()
//! }
//! ```
//!
//! Start such a program with `rucx-run -n N`, MPICH's `mpiexec`, Open MPI's `mpirun`, or Slurm's
//! `srun --mpi=pmix`. With no launcher it is a job of one rank.
//!
//! | Start from | For |
//! |---|---|
//! | [`Job`], [`Options`] | Joining and ending the job; waiting; progress threads |
//! | [`Team`], [`Group`], [`op`] | Collectives and tagged messages |
//! | [`Segment`] | Puts, gets and atomics |
//! | [`Handler`], [`Message`] | Active messages |
//! | [`NamedBarrier`] | A barrier that compares ids |
//! | [`Event`] | Operations in flight |

// From the bottom up: a module imports only from the groups before its own.
mod error;
pub mod op;
mod schedule;

mod group;
mod membership;
mod sync;

mod launcher;

mod runtime;

mod event;

mod data;
mod lend;

mod team;

mod named;
mod progress;
mod segment_table;

mod am;
mod segment;

mod job;

mod options;

pub use am::{Category, FIRST_HANDLER, Handler, MAX_ARGUMENTS, Message, Payload, Token};
pub use data::{Data, Release};
pub use error::{Error, Result};
pub use event::{AnyEvent, Event, test_all, test_some, wait_all, wait_some};
pub use group::Group;
pub use job::Job;
pub use named::{BarrierId, NamedBarrier};
pub use op::Plain;
pub use options::{Options, init};
pub use progress::{HIDDEN_CONCURRENCY, ProgressThread, Roles};
pub use runtime::Implicit;
pub use schedule::Root;
pub use segment::Segment;
pub use segment_table::page_size;
pub use team::{Bridge, Status, Team};
pub use ucp::{Atomic, Region, Settings, Span, WaitMode};
