//! The clock, and statistics that hold up on a machine whose speed drifts.

use std::sync::atomic::{Ordering::SeqCst, fence};
use std::time::Instant;

use anyhow::Result;

use crate::program::Trial;

/// How many stretches of a round only bring the trial back into the caches, and how many count.
const WARM_UP: usize = 2;
const STRETCHES: usize = 12;

/// When a stretch began and ended.
pub(crate) type Span = (Instant, Instant);

/// Runs `work` on the clock, which stops only when its stores have left the store buffer.
#[inline(never)]
pub(crate) fn clocked(work: &mut dyn FnMut() -> Result<()>) -> Result<Span> {
    fence(SeqCst);
    let start = Instant::now();
    work()?;
    fence(SeqCst);
    Ok((start, Instant::now()))
}

pub(crate) fn nanoseconds((start, end): Span) -> f64 {
    (end - start).as_nanos() as f64
}

/// One round of `trial`: the mean nanoseconds for `requests`, less the clock's own cost.
pub(crate) fn round(trial: &mut dyn Trial, requests: usize) -> Result<f64> {
    let mut total = 0.0;
    for stretch in 0..WARM_UP + STRETCHES {
        trial.prepare(requests)?;
        let idle = nanoseconds(clocked(&mut || Ok(()))?);
        let busy = nanoseconds(clocked(&mut || trial.run())?);
        trial.settle()?;
        if stretch >= WARM_UP {
            total += busy - idle;
        }
    }
    // An interrupt in an idle reading makes an outlier, which must stay a valid divisor.
    Ok((total / STRETCHES as f64).max(1.0))
}

pub(crate) fn median(values: impl IntoIterator<Item = f64>) -> Option<f64> {
    let mut values: Vec<f64> = values.into_iter().collect();
    values.sort_by(f64::total_cmp);
    let (low, high) = (values.len().checked_sub(1)? / 2, values.len() / 2);
    Some(values[low].midpoint(values[high]))
}

/// How many times as fast `rounds` were as the `stock` rounds beside them. `None` is a void round.
pub(crate) fn paired_ratio(stock: &[Option<f64>], rounds: &[Option<f64>]) -> Option<f64> {
    median(stock.iter().zip(rounds).filter_map(|(stock, own)| Some((*stock)? / (*own)?)))
}

pub(crate) fn geometric_mean(ratios: &[f64]) -> f64 {
    (ratios.iter().map(|ratio| ratio.ln()).sum::<f64>() / ratios.len() as f64).exp()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_median_is_the_middle() {
        assert_eq!(median([9.0, 1.0, 2.0]), Some(2.0));
        assert_eq!(median([9.0, 1.0, 2.0, 4.0]), Some(3.0));
        assert_eq!(median([]), None);
    }

    #[test]
    fn drift_outliers_and_void_rounds_leave_the_ratio_alone() {
        let stock = [Some(30.0), Some(60.0), Some(45.0), Some(9000.0), None];
        let own = [Some(10.0), Some(20.0), Some(15.0), Some(10.0), Some(1.0)];
        assert_eq!(paired_ratio(&stock, &own), Some(3.0));
    }

    #[test]
    fn the_mean_is_geometric() {
        assert!((geometric_mean(&[1.0, 4.0, 16.0]) - 4.0).abs() < 1e-12);
    }
}
