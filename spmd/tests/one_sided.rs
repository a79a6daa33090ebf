//! Segments, puts, gets, atomics and active messages, in jobs of threads.

mod common;

use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering::SeqCst};
use std::sync::{Arc, Mutex};
use std::thread;

use common::{compute_until, everywhere, on_threads, options, refused};
use spmd::{Atomic, Category, Error, Event, Handler, Implicit, Message, Payload, Release, Roles, Span, page_size};

const SIZES: [usize; 6] = [0, 1, 100, 9000, 70_001, 1 << 20];
const SEGMENT: usize = 2 << 20;

fn pattern(seed: usize, len: usize) -> Vec<u8> {
    (0..len).map(|index| (index * 31 + index / 251 + seed) as u8).collect()
}

fn fill(span: &Span, bytes: &[u8]) {
    span.region().write(span.offset(), bytes).unwrap();
}

fn contents(span: &Span) -> Vec<u8> {
    span.view().into_view().to_vec()
}

#[test]
fn every_form_of_put_and_get_moves_the_bytes() {
    everywhere(&[1, 2], |job| {
        let (segment, peer) = (job.attach(SEGMENT)?, (job.rank() + 1) % job.size());
        for (len, form) in SIZES.into_iter().flat_map(|len| (0..7).map(move |form| (len, form))) {
            let (bytes, span, at) = (pattern(len + form, len), job.allocate(len)?, 1 + form);
            // Whenever the source is said to be free, it is spoilt at once.
            let spoil = || fill(&span, &vec![0xee; len]);
            fill(&span, &bytes);
            let mut event = Event::default();
            match form {
                0 => segment.put(peer, at, &bytes)?,
                1 => event = segment.start_put(peer, at, &span, Release::Now)?,
                2 => segment.start_put(peer, at, &span, Release::Defer)?.wait()?,
                3 => {
                    let mut free = Event::default();
                    event = segment.start_put(peer, at, &span, Release::Event(&mut free))?;
                    free.wait()?;
                }
                4 => segment.put_implicit(peer, at, &span, Release::Now)?,
                5 => {
                    segment.put_implicit(peer, at, &span, Release::Group)?;
                    job.wait_implicit(Implicit::SOURCE)?;
                }
                _ => job.access_region(|| segment.put_implicit(peer, at, &span, Release::Defer))?.wait()?,
            }
            spoil();
            event.wait()?;
            job.wait_implicit(Implicit::PUT)?;
            job.world().barrier()?;
            assert!(contents(&segment.local().span(at..at + len)?) == bytes, "put form {form} of {len} bytes");

            match form % 4 {
                0 => segment.get_into(peer, at, &span)?,
                1 => segment.start_get(peer, at, &span)?.wait()?,
                2 => {
                    segment.get_implicit(peer, at, &span)?;
                    while !job.test_implicit(Implicit::GET)? {
                        job.poll()?;
                        thread::yield_now();
                    }
                }
                _ => {
                    let mut room = vec![0; len];
                    segment.get(peer, at, &mut room)?;
                    fill(&span, &room);
                }
            }
            assert!(contents(&span) == bytes, "get form {form} of {len} bytes");
            job.world().barrier()?;
        }
        Ok(())
    });
}

#[test]
fn a_value_touches_only_its_width() {
    everywhere(&[2], |job| {
        let (segment, peer) = (job.attach(page_size())?, 1 - job.rank());
        for width in 1..=8 {
            let (at, value) = (width * 17, 0x8182_8384_8586_8788);
            match width % 3 {
                0 => segment.put_value(peer, at, value, width)?,
                1 => segment.start_put_value(peer, at, value, width)?.wait()?,
                _ => segment
                    .put_value_implicit(peer, at, value, width)
                    .and_then(|()| job.wait_implicit(Implicit::PUT))?,
            }
            assert_eq!(segment.get_value(peer, at, width)?, value & u64::MAX >> (64 - 8 * width));
            assert_eq!(segment.get_value(peer, at + width, 8)?, 0);
        }
        Ok(())
    });
}

#[test]
fn seventy_thousand_operations_may_be_outstanding() {
    everywhere(&[2], |job| {
        let (segment, peer) = (job.attach(SEGMENT)?, 1 - job.rank());
        (0..70_000).try_for_each(|index| segment.put_implicit(peer, 4 * index, &[index as u32], Release::Now))?;
        job.wait_implicit(Implicit::all())?;
        let room = job.allocate(4 * 70_000)?;
        for at in (0..70_000).map(|index| 4 * index) {
            segment.get_implicit(peer, at, &room.region().span(room.offset() + at..room.offset() + at + 4)?)?;
        }
        job.wait_implicit(Implicit::all())?;
        assert!(contents(&room) == (0..70_000u32).flat_map(u32::to_ne_bytes).collect::<Vec<_>>());
        Ok(())
    });
}

#[test]
fn an_implicit_wait_covers_only_the_calling_thread() {
    let asleep = Arc::new([AtomicBool::new(false), AtomicBool::new(true)]);
    on_threads(options("tcp"), 2, move |job| {
        let segment = job.attach(page_size())?;
        if job.rank() == 1 {
            asleep[0].store(true, SeqCst);
            compute_until(|| !asleep[1].load(SeqCst));
            return Ok(());
        }
        compute_until(|| job.poll().is_ok() && asleep[0].load(SeqCst));
        segment.get_implicit(1, 0, &job.allocate(8)?)?;
        thread::scope(|scope| scope.spawn(|| job.wait_implicit(Implicit::all())).join().unwrap())?;
        assert!(job.test_implicit(Implicit::PUT)? && !job.test_implicit(Implicit::GET)?);
        asleep[1].store(false, SeqCst);
        job.wait_implicit(Implicit::GET)
    });
}

#[test]
fn atomics_from_all_ranks_add_up() {
    everywhere(&[4], |job| {
        let segment = job.attach(page_size())?;
        let mut tickets = Vec::new();
        for _ in 0..50 {
            tickets.push(segment.atomic(0, 0, Atomic::add(1u64))?);
            tickets.push(segment.start_atomic(0, 0, Atomic::add(1u64))?.wait()?);
            segment.atomic_implicit(0, 8, Atomic::add(u32::MAX))?;
        }
        job.wait_implicit(Implicit::ATOMIC)?;
        let mut winners = [u8::from(segment.atomic(0, 16, Atomic::compare_swap(0u32, 5))? == 0)];
        job.world().allreduce(&mut winners, spmd::op::sum)?;
        let mut all = job.world().start_allgather(tickets)?.wait()?;
        all.sort_unstable();
        assert!(all.into_iter().eq(0..400));
        assert_eq!((winners, segment.get_value(0, 8, 8)?), ([1], u64::from(200u32.wrapping_neg())));
        Ok(())
    });
}

#[test]
fn a_target_that_computes_answers_through_its_progress_thread() {
    for transport in ["shm", "tcp", "sim"] {
        on_threads(options(transport).progress_threads(Roles::RECEIVE), 2, |job| {
            let segment = job.attach(page_size())?;
            segment.local().write(8, &[42])?;
            job.world().barrier()?;
            if job.rank() == 1 {
                let word = segment.local().word64(0)?;
                compute_until(|| word.load(SeqCst) == 42);
                return Ok(());
            }
            segment.atomic(1, 0, Atomic::swap(segment.get_value(1, 8, 1)?)).map(drop)
        });
    }
}

#[test]
fn segments_may_differ_and_bounds_are_checked() {
    everywhere(&[2], |job| {
        // One rank's bad size fails the call on all, and they can try again.
        refused(job.attach(page_size() + job.rank()), "rank 1");
        refused(job.attach(0), "whole number of pages");
        let segment = job.attach(page_size() * (job.rank() + 1))?;
        refused(job.attach(page_size()), "already");
        let end = segment.len_of(0)?;
        assert_eq!((end, segment.len_of(1)?), (page_size(), 2 * page_size()));
        refused(segment.put(0, end, &[0u8]), "segment of rank 0");
        refused(segment.get(0, usize::MAX, &mut [0u8; 2]), "segment of rank 0");
        refused(segment.put(2, 0, &[0u8]), "rank 2 is not in");
        refused(segment.get_value(0, 0, 9), "1 to 8");
        refused(segment.atomic(0, 4, Atomic::add(1u64)), "aligned");
        refused(segment.start_put(0, 0, &[0u8], Release::Group), "Release::Group");
        refused(segment.put_implicit(0, 0, &[0u8], Release::Event(&mut Event::default())), "Release::Event");
        refused(job.request(0, Message::long(200, &[0u8; 2], end - 1)), "segment of rank 0");
        refused(job.request(0, Message::medium(200, &vec![0u8; job.max_medium() + 1])), "limit");
        refused(job.request(0, Message::medium(200, &[0u8]).release(Release::Defer)), "Release::Defer");
        refused(job.request(0, Message::short(200).arguments(&[0; 17])), "17 arguments");
        refused(job.request(0, Message::short(5)), "index 5");
        segment.put(0, end, &[0u8; 0])
    });
}

#[test]
fn messages_of_each_category_are_echoed() {
    everywhere(&[1, 2], |job| {
        let (segment, peer) = (job.attach(2 * SEGMENT)?, (job.rank() + 1) % job.size());
        let replies = Arc::new(Mutex::new(Vec::new()));
        let handlers = |count: usize, category, replies: Arc<Mutex<Vec<_>>>| {
            let (mine, theirs) = (segment.local().clone(), segment.local().clone());
            let echo = Handler::request(category, count, move |token| {
                let (index, source) = (token.index() - 1, token.source());
                let outcome = match token.payload() {
                    Payload::None => token.reply(Message::short(index).arguments(token.arguments())),
                    Payload::Medium(bytes) => {
                        assert!(bytes.as_ptr().addr().is_multiple_of(16));
                        token.reply(Message::medium(index, bytes).arguments(token.arguments()))
                    }
                    Payload::Long { offset, len } => {
                        let span = mine.span(offset..offset + len).unwrap();
                        token.reply(Message::long(index, &span, SEGMENT + offset).arguments(token.arguments()))
                    }
                };
                outcome.unwrap_or_else(|error| panic!("replying to rank {source}: {error}"));
                refused(token.reply(Message::short(index)), "one reply");
            });
            let note = Handler::reply(category, count, move |token| {
                refused(token.reply(Message::short(200)), "reply handler");
                let bytes = match token.payload() {
                    Payload::None => Vec::new(),
                    Payload::Medium(bytes) => bytes.to_vec(),
                    Payload::Long { offset, len } => {
                        assert_eq!(offset, SEGMENT + 3);
                        contents(&theirs.span(offset..offset + len).unwrap())
                    }
                };
                replies.lock().unwrap().push((token.source(), token.arguments().to_vec(), bytes));
            });
            job.register([echo, note])
        };
        for count in 0..=spmd::MAX_ARGUMENTS {
            let [short, _] = handlers(count, Category::Short, replies.clone())?;
            let [data, _] = handlers(count, Category::MediumOrLong, replies.clone())?;
            job.world().barrier()?;
            let arguments: Vec<_> = (0..count as i32).map(|index| i32::MIN + index).collect();
            for kind in 0..3 {
                let len = [0, SIZES[count % 6].min(job.max_medium()), SIZES[count % 6]][kind];
                let (bytes, span, mut free) = (pattern(count, len), job.allocate(len)?, Event::default());
                fill(&span, &bytes);
                let release = match count / 6 {
                    0 => Release::Now,
                    1 => Release::Group,
                    _ => Release::Event(&mut free),
                };
                let message = match kind {
                    0 => Message::short(short),
                    1 => Message::medium(data, &span),
                    _ => Message::long(data, &span, 3),
                };
                job.request(peer, message.arguments(&arguments).release(release))?;
                free.wait()?;
                job.wait_implicit(Implicit::MESSAGE)?;
                fill(&span, &vec![0xee; len]);
                job.block_until(|| !replies.lock().unwrap().is_empty())?;
                assert!(*replies.lock().unwrap() == [(peer, arguments.clone(), bytes)], "kind {kind}, {len} bytes");
                replies.lock().unwrap().clear();
            }
        }
        Ok(())
    });
}

#[test]
fn floods_from_both_ends_are_each_answered_once() {
    everywhere(&[1, 2], |job| {
        let answers = Arc::new(AtomicUsize::new(0));
        let counter = answers.clone();
        job.register([
            Handler::request(Category::Medium, 0, |token| token.reply(Message::medium(131, &[0u8; 3000])).unwrap())
                .at(130),
            Handler::reply(Category::Medium, 0, move |_| _ = counter.fetch_add(1, SeqCst)).at(131),
        ])?;
        job.world().barrier()?;
        (0..3000).try_for_each(|_| job.request((job.rank() + 1) % job.size(), Message::medium(130, &[0u8; 1000])))?;
        job.block_until(|| answers.load(SeqCst) >= 3000)?;
        job.world().barrier()?;
        assert_eq!(answers.load(SeqCst), 3000);
        Ok(())
    });
}

#[test]
fn an_immediate_request_declines_when_the_queue_is_full() {
    on_threads(options("shm"), 1, |job| {
        let handled = Arc::new(AtomicUsize::new(0));
        let counter = handled.clone();
        let [index] =
            job.register([Handler::request(Category::Medium, 0, move |_| _ = counter.fetch_add(1, SeqCst))])?;
        let send = || job.try_request(0, Message::medium(index, &[0u8; 4000]));
        job.request(0, Message::medium(index, &[0u8]))?;
        let sent = 1 + (0..1_000_000).take_while(|_| send().unwrap()).count();
        assert!(sent < 1_000_000);
        job.block_until(|| handled.load(SeqCst) >= sent)?;
        job.poll()?;
        assert_eq!(handled.load(SeqCst), sent);
        Ok(())
    });
}

#[test]
fn chosen_indices_come_from_the_top_after_the_fixed_ones() {
    on_threads(options("shm"), 1, |job| {
        let any = || Handler::request(Category::Short, 0, |_| ());
        assert_eq!(job.register([any(), any().at(255), any(), any().at(253)])?, [254, 255, 252, 253]);
        refused(job.register([any().at(130), any().at(255)]), "255 is taken");
        refused(job.register([any().at(127)]), "index 127");
        refused(job.register([Handler::reply(Category::Short, 17, |_| ())]), "17 arguments");
        assert_eq!(job.register([any().at(130)])?, [130]);
        assert_eq!((0..200).take_while(|_| job.register([any()]).is_ok()).count(), 128 - 5);
        Ok(())
    });
}

#[test]
fn a_handler_that_waits_gets_an_error() {
    on_threads(options("shm"), 1, |job| {
        let (world, seen) = (job.world().clone(), Arc::new(Mutex::new(None)));
        let outcome = seen.clone();
        let [index] = job.register([Handler::request(Category::Short, 0, move |_| {
            *outcome.lock().unwrap() = Some(world.barrier());
        })])?;
        job.request(0, Message::short(index))?;
        job.block_until(|| seen.lock().unwrap().is_some())?;
        assert!(matches!(*seen.lock().unwrap(), Some(Err(Error::Misuse(_)))));
        Ok(())
    });
}

#[test]
fn the_thread_query_follows_the_options() {
    on_threads(options("shm").progress_threads(Roles::RECEIVE), 1, |job| {
        assert!(job.has_hidden_concurrency());
        assert!(matches!(job.take_progress_threads(), Err(Error::Resource(_))));
        Ok(())
    });
    on_threads(options("shm").progress_threads(Roles::SEND).defer_threads(), 1, |job| {
        let threads = job.take_progress_threads()?;
        assert!(!job.has_hidden_concurrency() && threads.iter().map(|thread| thread.roles()).eq([Roles::SEND]));
        assert!(matches!(job.take_progress_threads(), Err(Error::Misuse(_))));
        Ok(())
    });
}
