//! Runs numbered tasks on the calling thread and a private pool, with a way to interrupt them.

use std::collections::BTreeMap;
use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering::Relaxed};
use std::sync::{Arc, Mutex, PoisonError};
use std::time::{Duration, Instant};

use rayon::{ThreadPool, ThreadPoolBuilder};

use crate::error::{Error, Result};
use crate::simd::Isa;

const POLL_INTERVAL: Duration = Duration::from_millis(50);
/// Work per thread, in element operations, below which waking the thread costs more than it saves.
const WORK_PER_THREAD: usize = 1 << 18;

/// The pool, with the id of the process that started its threads.
static POOL: Mutex<Option<(u32, Arc<ThreadPool>)>> = Mutex::new(None);

fn pool_of_at_least(size: usize) -> Result<Arc<ThreadPool>> {
    let mut slot = POOL.lock().unwrap_or_else(PoisonError::into_inner);
    let process = std::process::id();
    // A forked child inherits the pool but not its threads, so it can neither use nor drop it.
    std::mem::forget(slot.take_if(|(owner, _)| *owner != process));
    if let Some((_, pool)) = slot.as_ref().filter(|(_, p)| p.current_num_threads() >= size) {
        return Ok(pool.clone());
    }
    let pool = ThreadPoolBuilder::new()
        .num_threads(size)
        .thread_name(|i| format!("vortex-rs-{i}"))
        .build()
        .map_err(|error| Error::Invalid(format!("cannot start {size} threads: {error}")))?;
    Ok(slot.insert((process, Arc::new(pool))).1.clone())
}

/// What a kernel runs on: an instruction set and threads.
pub struct Workers<'a> {
    pub isa: Isa,
    threads: usize,
    pool: Option<Arc<ThreadPool>>,
    interrupted: &'a (dyn Fn() -> bool + Sync),
    last_poll: Mutex<Instant>,
}

/// Lets a long task learn that it should stop.
pub struct Stop<'a> {
    flag: &'a AtomicBool,
    /// Set on the calling thread alone, which is the one that receives signals.
    poller: Option<&'a Workers<'a>>,
}

impl Stop<'_> {
    pub fn check(&self) -> Result<()> {
        if self.poller.is_some_and(Workers::poll) {
            self.flag.store(true, Relaxed);
        }
        if self.flag.load(Relaxed) { Err(Error::Interrupted) } else { Ok(()) }
    }
}

impl<'a> Workers<'a> {
    /// `interrupted` is called now and then, on the thread that runs the kernel.
    ///
    /// This takes a process-wide lock. Call it where no other thread can fork: in Python, while
    /// holding the GIL.
    pub fn new(
        isa: Isa,
        threads: usize,
        interrupted: &'a (dyn Fn() -> bool + Sync),
    ) -> Result<Self> {
        let threads = threads.max(1);
        let pool = (threads > 1).then(|| pool_of_at_least(threads - 1)).transpose()?;
        let last_poll = Mutex::new(Instant::now());
        Ok(Workers { isa, threads, pool, interrupted, last_poll })
    }

    fn poll(&self) -> bool {
        let mut last = self.last_poll.lock().unwrap_or_else(PoisonError::into_inner);
        let due = last.elapsed() >= POLL_INTERVAL;
        if due {
            *last = Instant::now();
        }
        due && (self.interrupted)()
    }

    /// How many threads are worth using for `work` element operations.
    pub fn threads_for(&self, work: usize) -> usize {
        self.threads.min(work / WORK_PER_THREAD).max(1)
    }

    /// Runs tasks `0..count`, which together make about `work` element operations.
    pub fn for_each(
        &self,
        count: usize,
        work: usize,
        task: impl Fn(usize, &Stop) -> Result<()> + Sync,
    ) -> Result<()> {
        self.run(count, work, &task)
    }

    /// Like [`Workers::for_each`], where each task has an item of its own to change.
    pub fn for_each_mut<T: Send>(
        &self,
        items: impl IntoIterator<Item = T>,
        work: usize,
        task: impl Fn(usize, &mut T) -> Result<()> + Sync,
    ) -> Result<()> {
        let items: Vec<Mutex<T>> = items.into_iter().map(Mutex::new).collect();
        self.run(items.len(), work, &|index, _| {
            task(index, &mut items[index].lock().unwrap_or_else(PoisonError::into_inner))
        })
    }

    /// Like [`Workers::for_each`], and hands the results to `absorb` in task order, so that sums
    /// have the same bits for any number of threads.
    pub fn reduce<R: Send>(
        &self,
        count: usize,
        work: usize,
        task: impl Fn(usize, &Stop) -> Result<R> + Sync,
        absorb: impl FnMut(usize, R) + Send,
    ) -> Result<()> {
        let queue = Mutex::new((0, BTreeMap::new(), absorb));
        self.run(count, work, &|index, stop| {
            let result = task(index, stop)?;
            let mut queue = queue.lock().unwrap_or_else(PoisonError::into_inner);
            let (next, waiting, absorb) = &mut *queue;
            waiting.insert(index, result);
            while let Some(result) = waiting.remove(next) {
                absorb(*next, result);
                *next += 1;
            }
            Ok(())
        })
    }

    fn run(
        &self,
        count: usize,
        work: usize,
        task: &(dyn Fn(usize, &Stop) -> Result<()> + Sync),
    ) -> Result<()> {
        let (next, flag) = (AtomicUsize::new(0), AtomicBool::new(false));
        let failure = Mutex::new(None::<(usize, Error)>);
        let drain = |is_caller: bool| {
            let poller = is_caller.then_some(self);
            let stop = Stop { flag: &flag, poller };
            loop {
                let index = next.fetch_add(1, Relaxed);
                if index >= count {
                    return;
                }
                if let Err(error) = stop.check().and_then(|()| task(index, &stop)) {
                    // Earlier tasks have started and will finish, so the first failure is found.
                    next.fetch_max(count, Relaxed);
                    let mut failure = failure.lock().unwrap_or_else(PoisonError::into_inner);
                    if failure.as_ref().is_none_or(|(first, _)| index < *first) {
                        *failure = Some((index, error));
                    }
                }
            }
        };
        let threads = self.threads_for(work).min(count);
        match &self.pool {
            Some(pool) if threads > 1 => pool.in_place_scope(|scope| {
                (1..threads).for_each(|_| scope.spawn(|_| drain(false)));
                drain(true);
            }),
            _ => drain(true),
        }
        match failure.into_inner().unwrap_or_else(PoisonError::into_inner) {
            Some((_, error)) => Err(error),
            None => Ok(()),
        }
    }
}

#[cfg(test)]
pub(crate) mod tests {
    use super::*;

    pub fn workers(isa: Isa, threads: usize) -> Workers<'static> {
        Workers::new(isa, threads, &|| false).unwrap()
    }

    fn any_isa() -> Isa {
        Isa::widest(None).unwrap()
    }

    #[test]
    fn results_arrive_in_task_order() {
        let mut seen = Vec::new();
        let task = |i: usize, _: &Stop| {
            std::thread::sleep(Duration::from_micros(i as u64 % 3 * 300));
            Ok(i)
        };
        let workers = workers(any_isa(), 4);
        workers.reduce(40, usize::MAX, task, |_, i| seen.push(i)).unwrap();
        assert_eq!(seen, (0..40).collect::<Vec<_>>());
    }

    #[test]
    fn the_first_failure_is_reported() {
        let task = |row, _: &Stop| if row < 7 { Ok(()) } else { Err(Error::overflow(row)) };
        let result = workers(any_isa(), 4).for_each(40, usize::MAX, task);
        assert_eq!(result, Err(Error::overflow(7)));
    }

    #[test]
    fn an_interrupt_stops_every_thread() {
        let workers = Workers::new(any_isa(), 3, &|| true).unwrap();
        let endless = |_, stop: &Stop| loop {
            stop.check()?;
        };
        assert_eq!(workers.for_each(9, usize::MAX, endless), Err(Error::Interrupted));
    }
}
