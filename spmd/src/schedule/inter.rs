//! Collectives between the two sides of an inter-team. Rank 0 of a side speaks for it.

use super::movement::WINDOW;
use super::{Area, Kind, Planner, Root, Side, Span, Step};

impl Planner<'_> {
    pub(super) fn across(&mut self, remote: Side, kind: Kind, block: usize) {
        let input = |blocks| Span::whole(Area::Input, block * blocks);
        let output = |blocks| Span::whole(Area::Output, block * blocks);
        let send = |rank, span| Step::Send(remote.first + rank, span);
        let receive = |rank, span| Step::Receive(remote.first + rank, span);
        let side = if self.rank == 0 { block * self.size } else { 0 };
        match kind {
            Kind::Broadcast(Root::Here) => self.out.steps.push(send(0, output(1))),
            Kind::Reduce(Root::Here) => self.out.steps.push(receive(0, output(1))),
            Kind::Gather(Root::Here) => self.out.steps.push(receive(0, output(remote.size))),
            Kind::Scatter(Root::Here) => self.out.steps.push(send(0, input(remote.size))),
            Kind::Broadcast(Root::Beside)
            | Kind::Reduce(Root::Beside)
            | Kind::Gather(Root::Beside)
            | Kind::Scatter(Root::Beside) => {}
            Kind::Broadcast(Root::Rank(root)) => {
                self.lead(&[receive(root, output(1))]);
                self.broadcast(0, output(1));
            }
            Kind::Reduce(Root::Rank(root)) => {
                let total = self.spare_copy(output(1));
                self.reduce(0, total);
                self.lead(&[send(root, total)]);
            }
            Kind::Gather(Root::Rank(root)) => {
                let all = self.scratch(side);
                self.gather(0, input(1), all);
                self.lead(&[send(root, all)]);
            }
            Kind::Scatter(Root::Rank(root)) => {
                let all = self.scratch(side);
                self.lead(&[receive(root, all)]);
                self.scatter(0, all, output(1));
            }
            Kind::Allreduce => {
                let total = self.spare_copy(output(1));
                self.reduce(0, total);
                self.lead(&[send(0, total), receive(0, output(1))]);
                self.broadcast(0, output(1));
            }
            Kind::Allgather => {
                let all = self.scratch(side);
                self.gather(0, input(1), all);
                self.lead(&[send(0, all), receive(0, output(remote.size))]);
                self.broadcast(0, output(remote.size));
            }
            Kind::Alltoall => {
                // Two members meet in the round that is the sum of their ranks.
                let rounds = self.size.max(remote.size);
                for round in 0..rounds {
                    let peer = (round + rounds - self.rank) % rounds;
                    if peer < remote.size {
                        self.out.steps.push(send(peer, input(remote.size).blocks(block, peer, 1)));
                        self.out.steps.push(receive(peer, output(remote.size).blocks(block, peer, 1)));
                    }
                    if (round + 1) % WINDOW == 0 {
                        self.wait();
                    }
                }
            }
            Kind::Barrier | Kind::AllgatherBoth | Kind::Scan => unreachable!("{kind:?} is not planned by sides"),
        }
    }

    /// The leader's steps, between two phases within its side.
    fn lead(&mut self, steps: &[Step]) {
        if self.rank == 0 {
            self.wait();
            self.out.steps.extend(steps);
            self.wait();
        }
    }
}
