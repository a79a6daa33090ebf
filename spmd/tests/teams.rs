//! Teams, collectives and tagged messages, in jobs of threads.

mod common;

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};

use common::{compute_until, everywhere, on_threads, options, refused};
use spmd::BarrierId::{Anonymous, Named};
use spmd::{Bridge, Error, Event, Job, Result, Roles, Root, Team, op};

fn block(from: usize, to: usize, count: usize) -> Vec<u64> {
    (0..count).map(|index| (from * 1_000_003 + to * 1009 + index) as u64).collect()
}

/// Starts the collective numbered `which`, and says what it must give.
fn start(team: &Team, which: usize, count: usize) -> Result<(Event<Vec<u64>>, Vec<u64>)> {
    let (rank, size) = (team.rank(), team.size());
    let (root, mine) = (which / 8 % size, block(rank, which, count));
    let sum = |ranks: usize| {
        let base = (0..ranks).sum::<usize>() * 1_000_003;
        block(0, which, count).iter().map(|value| value * ranks as u64 + base as u64).collect()
    };
    let from_all = |to| (0..size).flat_map(|from| block(from, to, count)).collect();
    let to_all = || (0..size).flat_map(|to| block(rank, to, count)).collect();
    Ok(match which % 8 {
        0 => (team.start_broadcast(root, mine)?, block(root, which, count)),
        1 => (team.start_reduce(root, mine.clone(), op::sum)?, if rank == root { sum(size) } else { mine }),
        2 => (team.start_allreduce(mine, op::sum)?, sum(size)),
        3 => (team.start_scan(mine, op::sum)?, sum(rank + 1)),
        4 => (team.start_gather(root, mine)?, if rank == root { from_all(which) } else { Vec::new() }),
        5 => (team.start_scatter(root, to_all(), mine)?, block(root, rank, count)),
        6 => (team.start_allgather(mine)?, from_all(which)),
        _ => (team.start_alltoall(to_all())?, from_all(rank)),
    })
}

#[test]
fn mixed_collectives_awaited_in_reverse_avoid_a_wildcard_receive() {
    everywhere(&[1, 3, 5, 7], |job| {
        let world = job.world();
        let mut wildcard = world.start_receive(None, None, vec![0u8; 64])?;
        let mut pending = Vec::new();
        for which in 0..100 {
            pending.push((start(world, which, [0, 1, 33, 1500, 5][which % 5])?, world.start_barrier()?));
        }
        for ((event, expected), barrier) in pending.into_iter().rev() {
            barrier.wait()?;
            assert!(event.wait()? == expected);
        }
        assert!(!wildcard.is_done());
        world.barrier()?;
        world.send((job.rank() + 1) % job.size(), 7, b"user")?;
        let (data, status) = wildcard.wait()?;
        assert_eq!((&data[..], status.tag, (status.source + 1) % job.size()), (&b"user"[..], 7, job.rank()));
        Ok(())
    });
}

#[test]
fn large_collectives_are_right() {
    everywhere(&[2, 5], |job| {
        for which in 8..16 {
            let (event, expected) = start(job.world(), which, 45_001)?;
            assert!(event.wait()? == expected, "collective {which}");
        }
        Ok(())
    });
}

#[test]
fn blocking_forms_work_on_slices() {
    everywhere(&[3], |job| {
        let (world, rank) = (job.world(), job.rank() as i16);
        let (mut one, mut all) = ([rank], [-1; 3]);
        world.gather(1, &one, &mut all)?;
        assert_eq!(all, if rank == 1 { [0, 1, 2] } else { [-1; 3] });
        world.scatter(1, if rank == 1 { &[7, 8, 9][..] } else { &[] }, &mut one)?;
        world.allgather(&one, &mut all)?;
        assert_eq!(all, [7, 8, 9]);
        world.alltoall(&all.map(|value| value * rank), &mut all)?;
        assert_eq!(all, [0, 7 + rank, 14 + 2 * rank]);
        world.scan(&mut one, op::product)?;
        assert_eq!(one, [[7, 56, 504][job.rank()]]);
        world.allgather(&[()], &mut [(); 3])
    });
}

#[test]
fn tiny_allreduces_keep_the_rank_order_at_every_length() {
    everywhere(&[2, 7], |job| {
        let digits = |low: [u32; 2], high: [u32; 2]| [low[0] * high[1] + high[0], low[1] * high[1]];
        let events = (0..9).map(|count| job.world().start_allreduce(vec![[job.rank() as u32 + 1, 10]; count], digits));
        for (count, event) in events.collect::<Vec<_>>().into_iter().enumerate().rev() {
            let expected = if job.size() == 2 { [12, 100] } else { [1_234_567, 10_000_000] };
            assert_eq!(event?.wait()?, vec![expected; count]);
        }
        Ok(())
    });
}

#[test]
fn a_mismatch_on_the_world_is_an_error_too() {
    for count in [2, 100] {
        on_threads(options("shm"), 3, move |job| {
            let outcome = job.world().allreduce(&mut vec![0u8; if job.rank() == 1 { count } else { 1 }], op::sum);
            assert!(matches!(outcome, Err(Error::CollectiveMismatch | Error::RankLeft(_))), "{outcome:?}");
            Ok(())
        });
    }
}

#[test]
fn a_float_sum_has_the_same_bits_everywhere() {
    everywhere(&[3, 4, 5, 6, 7, 8], |job| {
        let mine = [1e16f64, 1.0, -1e16][job.rank() % 3];
        let mut bits = Vec::new();
        for count in [1, 10_000] {
            let sums = job.world().start_allreduce(vec![mine; count], op::sum)?.wait()?;
            bits.extend([sums[0].to_bits(), sums[count - 1].to_bits()]);
        }
        let all = job.world().start_allgather(bits)?.wait()?;
        assert!(all.iter().all(|&bits| bits == all[0]));
        Ok(())
    });
}

/// Ranks 0 and 1 against the rest.
fn inter(job: &Job) -> Result<Team> {
    let left = job.rank() < 2;
    let side = job.world().split(Some(left.into()), 0)?.unwrap();
    side.create_inter(0, Some(Bridge { team: job.world(), remote_leader: if left { 2 } else { 0 }, tag: 1 }))
}

#[test]
fn an_inter_team_works_on_the_other_side() {
    everywhere(&[5], |job| {
        let (team, rank) = (inter(job)?, job.rank());
        let other = if rank < 2 { vec![2, 3, 4] } else { vec![0, 1] };
        assert_eq!(team.remote_group().unwrap().members(), other);
        assert_eq!(team.start_allgather(vec![rank])?.wait()?, other);
        assert_eq!(team.start_alltoall(vec![rank; other.len()])?.wait()?, other);
        assert_eq!(team.start_allreduce(vec![rank], op::sum)?.wait()?, [other.iter().sum::<usize>()]);

        let root = [Root::Beside, Root::Here, Root::Rank(1)][rank.min(2)];
        assert_eq!(team.start_broadcast(root, vec![rank])?.wait()?, [rank.min(1)]);
        assert_eq!(team.start_reduce(root, vec![rank], op::sum)?.wait()?, [if rank == 1 { 9 } else { rank }]);
        assert_eq!(team.start_gather(root, vec![rank])?.wait()?, if rank == 1 { other } else { vec![] });
        assert_eq!(team.start_scatter(root, vec![2, 3, 4], vec![0])?.wait()?, [if rank < 2 { 0 } else { rank }]);
        refused(team.scan(&mut [0], op::sum), "no scan");

        assert_eq!(team.merge(rank < 2)?.group().members(), [2, 3, 4, 0, 1]);
        // Colour 1 is missing on the left.
        let part = team.split(Some((rank == 4).into()), -(rank as i64))?;
        assert_eq!(part.map(|part| part.rank()), [Some(1), Some(0), Some(1), Some(0), None][rank]);
        Ok(())
    });
}

#[test]
fn a_message_that_outruns_its_team_is_kept_and_stays_in_it() {
    everywhere(&[2], |job| {
        let (first, second) = (job.world().start_duplicate()?, job.world().start_duplicate()?);
        if job.rank() == 0 {
            let sends = [first.wait()?.start_send(1, 0, vec![1])?, second.wait()?.start_send(1, 0, vec![2])?];
            job.world().barrier()?;
            return spmd::wait_all(&mut { sends });
        }
        job.world().barrier()?;
        for (team, expected) in [(second, 2), (first, 1)] {
            assert_eq!(team.wait()?.start_receive(None, None, vec![0])?.wait()?.0, [expected]);
        }
        Ok(())
    });
}

#[test]
fn dropped_events_are_harmless() {
    everywhere(&[2], |job| {
        let (world, peer) = (job.world(), 1 - job.rank());
        drop(world.start_receive(peer, 3, vec![0u8; 200_000])?);
        drop(world.start_allreduce(vec![1u64; 50_000], op::sum)?);
        world.barrier()?;
        drop(world.start_send(peer, 3, vec![9u8; 200_000])?);
        let (data, _) = world.start_receive(peer, 3, vec![0u8; 300_000])?.wait()?;
        assert!(data == [9; 200_000]);
        Ok(())
    });
}

#[test]
fn wait_some_reports_what_is_newly_done() {
    everywhere(&[1], |job| {
        let mut events = [1, 2].map(|tag| job.world().start_receive(0, tag, vec![0u8]).unwrap());
        assert!(!spmd::test_all(&mut events)?);
        for (tag, index) in [(2, 1), (1, 0)] {
            let send = job.world().start_send(0, tag, vec![5u8])?;
            assert_eq!(spmd::wait_some(&mut events)?, [index]);
            send.wait()?;
        }
        assert!(spmd::wait_some(&mut events)?.is_empty() && spmd::test_all(&mut events)?);
        Ok(())
    });
}

#[test]
fn a_message_that_does_not_fit_is_an_error_and_the_next_is_intact() {
    everywhere(&[2], |job| {
        let world = job.world();
        if job.rank() == 0 {
            return [9, 3, 4].into_iter().try_for_each(|len| world.send(1, 0, &vec![1u8; len]));
        }
        let mut room = [0u32; 2];
        assert!(matches!(world.receive(0, 0, &mut room), Err(Error::Truncated { sent: 9, room: 8, .. })));
        assert!(matches!(world.receive(0, 0, &mut room), Err(Error::Truncated { sent: 3, unit: 4, .. })));
        assert_eq!((world.receive(0, 0, &mut room)?.count, room[0]), (1, 0x0101_0101));
        Ok(())
    });
}

#[test]
fn bad_arguments_do_nothing() {
    on_threads(options("shm"), 2, |job| {
        let world = job.world();
        refused(world.broadcast(2, &mut [0]), "rank 2 is not in a team of 2");
        refused(world.broadcast(Root::Here, &mut [0]), "needs an inter-team");
        refused(world.allgather(&[0], &mut [0; 3]), "the result has 2 elements");
        refused(world.alltoall(&[0; 3], &mut [0; 3]), "do not divide");
        refused(world.scatter(job.rank(), &[0; 3], &mut [0]), "not 1 for each");
        refused(world.send(9, 0, &[0]), "rank 9");
        refused(world.merge(true), "needs an inter-team");
        refused(job.alone().create_group(&world.group(), 0), "are not in the team");
        refused(world.create_group(&world.group().exclude([job.rank()])?, 0), "caller is not in");
        refused(world.create_inter(0, None), "leader");
        refused(world.create(&world.group().include([job.rank(), 1 - job.rank()])?), "same group");

        let barrier = job.named_barrier();
        refused(barrier.wait(Anonymous), "no open phase");
        refused(barrier.try_wait(Anonymous), "no open phase");
        barrier.notify(Named(4))?;
        refused(barrier.notify(Named(4)), "an open phase");
        refused(barrier.pass(Named(4)), "an open phase");
        refused(barrier.result(), "an open phase");
        barrier.wait(Named(4))?;
        world.barrier()
    });
}

#[test]
fn members_who_disagree_get_an_error_and_other_teams_go_on() {
    let cases: [fn(&Team) -> Result<()>; 4] = [
        |team| if team.rank() == 0 { team.barrier() } else { team.allreduce(&mut [0u8; 0], op::sum) },
        |team| team.allreduce(&mut vec![0u8; 1 + team.rank() / 2], op::sum),
        |team| team.allreduce(&mut vec![0u8; if team.rank() == 1 { 1 << 20 } else { 1 }], op::sum),
        // Nobody sends anything here, so only asking can reveal it.
        |team| team.broadcast((team.rank() + 1) % 3, &mut [0u8]),
    ];
    everywhere(&[3], move |job| {
        for case in cases {
            let team = job.world().duplicate()?;
            assert!(matches!(case(&team), Err(Error::CollectiveMismatch)));
            assert!(matches!(team.barrier(), Err(Error::CollectiveMismatch)));
        }
        job.world().barrier()
    });
}

#[test]
fn waiting_for_a_rank_that_has_finished_is_an_error() {
    everywhere(&[4], |job| {
        let outcome = match job.rank() {
            0 => return Ok(()),
            1 => job.world().receive(0, 0, &mut [0u8]).map(drop),
            2 => job.world().send(0, 0, &vec![0u8; 80 << 20]),
            _ => Err(Error::RankLeft(0)),
        };
        assert!(matches!(outcome, Err(Error::RankLeft(0))), "{outcome:?}");
        let outcome = job.world().barrier();
        assert!(matches!(outcome, Err(Error::RankLeft(_))), "{outcome:?}");
        Ok(())
    });
}

#[test]
fn a_panic_in_an_operation_fails_the_collective_everywhere() {
    on_threads(options("shm"), 3, |job| {
        let rank = job.rank();
        let outcome =
            job.world().allreduce(&mut [1; 100], move |a, b| if rank == 0 { panic!("on purpose") } else { a + b });
        assert!(matches!(outcome, Err(Error::OperationPanicked(0))), "{outcome:?}");
        Ok(())
    });
}

#[test]
fn a_progress_thread_finishes_a_collective_whose_owner_computes() {
    for transport in ["shm", "tcp", "sim"] {
        let finished = Arc::new(AtomicBool::new(false));
        on_threads(options(transport).progress_threads(Roles::RECEIVE), 4, move |job| {
            // Rank 3's result passes through rank 1, in rounds that rank 1 cannot begin at once.
            let enter = || job.world().start_allreduce(vec![1u64; 40_000], op::sum);
            let side = job.world().duplicate()?;
            let event = if job.rank() == 1 {
                let (event, _entered) = (enter()?, side.start_broadcast(1, vec![0u8])?);
                compute_until(|| finished.load(Ordering::SeqCst));
                event
            } else {
                side.broadcast(1, &mut [0u8])?;
                enter()?
            };
            assert!(event.wait()? == [4; 40_000]);
            finished.fetch_or(job.rank() == 3, Ordering::SeqCst);
            Ok(())
        });
    }
}

#[test]
fn a_rank_that_returns_an_error_ends_a_job_of_threads() {
    let outcome = options("shm").run_on_threads(3, |job| match job.rank() {
        0 => job.block_until(|| false),
        1 => job.world().receive(None, None, &mut [0u8]).map(drop),
        _ => job.world().send(7, 0, &[0u8]),
    });
    refused(outcome, "rank 7 is not in a team");
}

#[test]
fn a_team_that_outlives_its_job_gives_errors() {
    let teams =
        options("shm").run_on_threads(2, |job| Ok((job.world().clone(), job.world().start_receive(0, 0, vec![0u8])?)));
    for (team, receive) in teams.unwrap() {
        assert!(matches!(team.barrier(), Err(Error::Finished)));
        assert!(matches!(receive.wait(), Err(Error::Finished)));
    }
}
