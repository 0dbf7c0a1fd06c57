//! Times two trials that run at once, each always on the same thread.

use std::sync::atomic::Ordering::{AcqRel, Acquire};
use std::sync::atomic::{AtomicBool, AtomicUsize};
use std::time::{Duration, Instant};
use std::{hint, panic, thread};

use anyhow::Result;

use crate::program::Trial;
use crate::timing::{self, Span};

const WARM_UP: usize = 1;
const STRETCHES: usize = 5;
/// Threads that start further apart than this were not both on a core.
const TOGETHER: Duration = Duration::from_nanos(500);
/// How long a thread spins for the other before it gives up its core.
const PATIENCE: Duration = Duration::from_micros(300);

/// The two halves of one contender's work.
pub(crate) type Duet = [Box<dyn Trial>; 2];

/// One round of one contender.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Round {
    /// From the first thread's start to the last one's end, in the median stretch.
    pub(crate) nanoseconds: f64,
    /// Whether the threads really ran at once. Otherwise they did not contend.
    pub(crate) is_concurrent: bool,
}

#[derive(Default)]
struct Barrier {
    arrivals: AtomicUsize,
    is_abandoned: AtomicBool,
}

impl Barrier {
    /// False if the other thread has left for good.
    fn meet(&self) -> bool {
        let (goal, start) = ((self.arrivals.fetch_add(1, AcqRel) | 1) + 1, Instant::now());
        while self.arrivals.load(Acquire) < goal {
            if self.is_abandoned.load(Acquire) {
                return self.arrivals.load(Acquire) >= goal;
            }
            match start.elapsed() < PATIENCE {
                true => hint::spin_loop(),
                false => thread::sleep(PATIENCE / 10),
            }
        }
        true
    }
}

/// Releases the other thread when this one ends, in whatever way.
struct Seat<'a>(&'a Barrier);

impl Drop for Seat<'_> {
    fn drop(&mut self) {
        self.0.is_abandoned.fetch_or(true, AcqRel);
    }
}

/// Gives the `duets` their turns, with `requests` for each half, and returns the rounds of each.
pub(crate) fn race(duets: &mut [Duet], requests: usize, rounds: usize) -> Result<Vec<Vec<Round>>> {
    let (barrier, count) = (Barrier::default(), duets.len());
    let (firsts, seconds): (Vec<_>, Vec<_>) =
        duets.iter_mut().map(|[first, second]| (first, second)).unzip();
    let (first, second) = thread::scope(|scope| {
        let second = scope.spawn(|| play(seconds, requests, rounds, &barrier));
        let first = play(firsts, requests, rounds, &barrier);
        (first, second.join().unwrap_or_else(|why| panic::resume_unwind(why)))
    });
    let stretches: Vec<_> = first?.into_iter().zip(second?).collect();
    let mut results = vec![Vec::new(); count];
    for (turn, stretches) in stretches.chunks(STRETCHES).enumerate() {
        results[turn % count].push(sum_up(stretches));
    }
    Ok(results)
}

fn play(
    mut trials: Vec<&mut Box<dyn Trial>>,
    requests: usize,
    rounds: usize,
    barrier: &Barrier,
) -> Result<Vec<Span>> {
    let (_seat, count) = (Seat(barrier), trials.len());
    let mut spans = Vec::with_capacity(rounds * count * STRETCHES);
    for turn in 0..rounds * count {
        let trial = &mut trials[turn % count];
        for stretch in 0..WARM_UP + STRETCHES {
            trial.prepare(requests)?;
            // The first meeting may find a thread asleep; the second starts both at once.
            if !(barrier.meet() && barrier.meet()) {
                return Ok(spans);
            }
            let span = timing::clocked(&mut || trial.run())?;
            if !barrier.meet() {
                return Ok(spans);
            }
            trial.settle()?;
            spans.extend((stretch >= WARM_UP).then_some(span));
            if !barrier.meet() {
                return Ok(spans);
            }
        }
    }
    Ok(spans)
}

fn sum_up(stretches: &[(Span, Span)]) -> Round {
    let is_together =
        |(one, other): &&(Span, Span)| one.0.max(other.0) - one.0.min(other.0) < TOGETHER;
    let length =
        |(one, other): &(Span, Span)| timing::nanoseconds((one.0.min(other.0), one.1.max(other.1)));
    let together = timing::median(stretches.iter().filter(is_together).map(length));
    let nanoseconds = together.or_else(|| timing::median(stretches.iter().map(length)));
    Round { nanoseconds: nanoseconds.unwrap_or(f64::NAN), is_concurrent: together.is_some() }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Fails when it has run this many more times.
    struct Lasts(usize);

    impl Trial for Lasts {
        fn prepare(&mut self, _: usize) -> Result<()> {
            Ok(())
        }

        fn run(&mut self) -> Result<()> {
            self.0 = self.0.checked_sub(1).ok_or_else(|| anyhow::anyhow!("worn out"))?;
            Ok(())
        }

        fn settle(&mut self) -> Result<()> {
            Ok(())
        }
    }

    #[test]
    fn a_failure_on_either_thread_ends_the_race() {
        for lives in [[3, 100], [100, 3]] {
            let duet = lives.map(|life| Box::new(Lasts(life)) as Box<dyn Trial>);
            assert_eq!(race(&mut [duet], 16, 2).unwrap_err().to_string(), "worn out");
        }
    }

    #[test]
    fn threads_that_take_turns_do_not_count_as_concurrent() {
        let start = Instant::now();
        let span =
            |from, to| (start + Duration::from_nanos(from), start + Duration::from_nanos(to));
        let (apart, together) = ((span(0, 900), span(900, 1800)), (span(0, 3000), span(100, 4000)));
        assert!(!sum_up(&[apart]).is_concurrent);
        let round = sum_up(&[apart, together, apart]);
        assert!(round.is_concurrent && round.nanoseconds == 4000.0, "{round:?}");
    }
}
