//! Runs numbered tasks on the calling thread and on helper threads, with a way to interrupt the
//! tasks.
//!
//! The helpers are the host library's threads if the caller lends those, and otherwise a private
//! pool.

use std::cell::Cell;
use std::collections::BTreeMap;
use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering::Relaxed};
use std::sync::{Arc, Mutex, PoisonError};
use std::thread;
use std::time::{Duration, Instant};

use rayon::{ThreadPool, ThreadPoolBuilder};

use super::error::{Error, Result};
use crate::simd::Isa;

const POLL_INTERVAL: Duration = Duration::from_millis(50);
/// Work per thread, in element operations, below which waking the thread costs more than it saves.
const WORK_PER_THREAD: usize = 1 << 18;

/// The threads of a host library, such as torch. `pool(count, job)` calls `job` on up to `count`
/// threads at once, the calling thread included, and returns when all those calls have ended.
pub type HostPool<'a> = &'a (dyn Fn(usize, &(dyn Fn() + Sync)) + Sync);

struct Pool {
    threads: ThreadPool,
    /// The number of idle threads. A call gives jobs only to idle threads, since a queued job would
    /// make the call wait for whatever long call is using the pool.
    idle: AtomicUsize,
}

/// The right to one idle thread of the pool.
struct Reservation<'a>(&'a AtomicUsize);

impl Drop for Reservation<'_> {
    fn drop(&mut self) {
        self.0.fetch_add(1, Relaxed);
    }
}

/// The pool, with the id of the process that started its threads.
static POOL: Mutex<Option<(u32, Arc<Pool>)>> = Mutex::new(None);

impl Pool {
    fn new(size: usize) -> Result<Self> {
        let threads = ThreadPoolBuilder::new()
            .num_threads(size)
            .thread_name(|i| format!("vortex-rs-{i}"))
            .build()
            .map_err(|error| Error::Invalid(format!("cannot start {size} threads: {error}")))?;
        // A thread's first allocation may reserve a malloc arena. Do that now, so that the arena
        // cannot take memory that `memory::require` has found free.
        threads.broadcast(|_| drop(std::hint::black_box(Box::new(0u8))));
        Ok(Pool { threads, idle: AtomicUsize::new(size) })
    }

    fn of_at_least(size: usize) -> Result<Arc<Self>> {
        let mut slot = POOL.lock().unwrap_or_else(PoisonError::into_inner);
        let process = std::process::id();
        // A forked child inherits the pool but not its threads, so it can neither use nor drop it.
        std::mem::forget(slot.take_if(|(owner, _)| *owner != process));
        match slot.as_ref() {
            Some((_, pool)) if pool.threads.current_num_threads() >= size => Ok(pool.clone()),
            _ => Ok(slot.insert((process, Arc::new(Pool::new(size)?))).1.clone()),
        }
    }

    fn reserve(&self) -> Option<Reservation<'_>> {
        let taken = self.idle.fetch_update(Relaxed, Relaxed, |idle| idle.checked_sub(1));
        taken.ok().map(|_| Reservation(&self.idle))
    }
}

enum Helpers<'a> {
    None,
    Private(Arc<Pool>),
    Lent(HostPool<'a>),
}

/// What a kernel runs on: an instruction set and threads.
pub struct Workers<'a> {
    pub isa: Isa,
    threads: usize,
    helpers: Helpers<'a>,
    interrupted: &'a (dyn Fn() -> bool + Sync),
    last_poll: Mutex<Instant>,
}

/// Lets a long task learn that it should stop.
pub struct Cancellation<'a> {
    flag: &'a AtomicBool,
    /// Set on the calling thread alone, which is the one that receives signals.
    poller: Option<&'a Workers<'a>>,
    unchecked_work: Cell<usize>,
}

impl Cancellation<'_> {
    /// Like [`Cancellation::check`], but checks only once enough `work` has built up. For small
    /// pieces of work, even reading the clock would be slow.
    #[inline(always)]
    pub fn check_before(&self, work: usize) -> Result<()> {
        let total = self.unchecked_work.take().saturating_add(work);
        if total >= WORK_PER_THREAD {
            return self.check();
        }
        self.unchecked_work.set(total);
        Ok(())
    }

    pub fn check(&self) -> Result<()> {
        if self.poller.is_some_and(Workers::poll) {
            self.flag.store(true, Relaxed);
        }
        if self.flag.load(Relaxed) { Err(Error::Interrupted) } else { Ok(()) }
    }
}

impl<'a> Workers<'a> {
    /// `interrupted` is polled on the thread that runs the kernel, and returns true to stop the
    /// kernel.
    ///
    /// This function takes a process-wide lock, so call it only where no other thread can fork: in
    /// Python, while holding the GIL.
    pub fn new(
        isa: Isa,
        threads: usize,
        host_pool: Option<HostPool<'a>>,
        interrupted: &'a (dyn Fn() -> bool + Sync),
    ) -> Result<Self> {
        let threads = threads.max(1);
        let helpers = match host_pool {
            _ if threads == 1 => Helpers::None,
            Some(host_pool) => Helpers::Lent(host_pool),
            None => Helpers::Private(Pool::of_at_least(threads - 1)?),
        };
        let last_poll = Mutex::new(Instant::now());
        Ok(Workers { isa, threads, helpers, interrupted, last_poll })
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
        task: impl Fn(usize, &Cancellation) -> Result<()> + Sync,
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
        task: impl Fn(usize, &Cancellation) -> Result<R> + Sync,
        absorb: impl FnMut(usize, R) + Send,
    ) -> Result<()> {
        let queue = Mutex::new((0, BTreeMap::new(), absorb));
        self.run(count, work, &|index, cancellation| {
            let result = task(index, cancellation)?;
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
        task: &(dyn Fn(usize, &Cancellation) -> Result<()> + Sync),
    ) -> Result<()> {
        let (next, flag) = (AtomicUsize::new(0), AtomicBool::new(false));
        let failure = Mutex::new(None::<(usize, Error)>);
        let drain = |is_caller: bool, before_each: &mut dyn FnMut()| {
            let poller = is_caller.then_some(self);
            let cancellation = Cancellation { flag: &flag, poller, unchecked_work: Cell::new(0) };
            loop {
                let index = next.fetch_add(1, Relaxed);
                if index >= count {
                    return;
                }
                before_each();
                if let Err(error) = cancellation.check().and_then(|()| task(index, &cancellation)) {
                    // Start no more tasks. All earlier tasks have started and will finish, so the
                    // failure with the lowest index is still found.
                    next.fetch_max(count, Relaxed);
                    let mut failure = failure.lock().unwrap_or_else(PoisonError::into_inner);
                    if failure.as_ref().is_none_or(|(first, _)| index < *first) {
                        *failure = Some((index, error));
                    }
                }
            }
        };
        let threads = self.threads_for(work).min(count);
        match &self.helpers {
            Helpers::Lent(host_pool) if threads > 1 => {
                let caller = thread::current().id();
                host_pool(threads, &|| drain(thread::current().id() == caller, &mut || ()));
            }
            Helpers::Private(pool) if threads > 1 => pool.threads.in_place_scope(|scope| {
                let (mut wanted, drain) = (threads - 1, &drain);
                drain(true, &mut || {
                    for reservation in std::iter::from_fn(|| pool.reserve()).take(wanted) {
                        wanted -= 1;
                        scope.spawn(move |_| {
                            drain(false, &mut || ());
                            drop(reservation);
                        });
                    }
                });
            }),
            _ => drain(true, &mut || ()),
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
        Workers::new(isa, threads, None, &|| false).unwrap()
    }

    fn any_isa() -> Isa {
        Isa::widest(None).unwrap()
    }

    #[test]
    fn results_arrive_in_task_order() {
        let mut seen = Vec::new();
        let task = |i: usize, _: &Cancellation| {
            std::thread::sleep(Duration::from_micros(i as u64 % 3 * 300));
            Ok(i)
        };
        let workers = workers(any_isa(), 4);
        workers.reduce(40, usize::MAX, task, |_, i| seen.push(i)).unwrap();
        assert_eq!(seen, (0..40).collect::<Vec<_>>());
    }

    #[test]
    fn the_first_failure_is_reported() {
        let task = |row, _: &Cancellation| if row < 7 { Ok(()) } else { Err(Error::overflow(row)) };
        let result = workers(any_isa(), 4).for_each(40, usize::MAX, task);
        assert_eq!(result, Err(Error::overflow(7)));
    }

    fn scoped_pool(threads: usize, job: &(dyn Fn() + Sync)) {
        thread::scope(|scope| {
            (1..threads).for_each(|_| drop(scope.spawn(job)));
            job();
        });
    }

    #[test]
    fn an_interrupt_stops_every_thread() {
        for host_pool in [None, Some(&scoped_pool as HostPool)] {
            let workers = Workers::new(any_isa(), 3, host_pool, &|| true).unwrap();
            let endless = |_, cancellation: &Cancellation| loop {
                cancellation.check()?;
            };
            assert_eq!(workers.for_each(9, usize::MAX, endless), Err(Error::Interrupted));
        }
    }

    #[test]
    fn a_short_call_does_not_wait_for_a_long_one() {
        let pool = Arc::new(Pool::new(1).unwrap());
        let sharing = || Workers {
            threads: 2,
            helpers: Helpers::Private(pool.clone()),
            ..workers(any_isa(), 1)
        };
        let (started, finished) = (std::sync::Barrier::new(3), AtomicBool::new(false));
        let deadline = Instant::now() + Duration::from_secs(60);
        let until_finished = |_, _: &Cancellation| {
            started.wait();
            while !finished.load(Relaxed) {
                assert!(Instant::now() < deadline, "the short call is waiting");
                thread::sleep(Duration::from_millis(1));
            }
            Ok(())
        };
        thread::scope(|scope| {
            scope.spawn(|| sharing().for_each(2, usize::MAX, until_finished));
            started.wait();
            sharing().for_each(8, usize::MAX, |_, _| Ok(())).unwrap();
            finished.store(true, Relaxed);
        });
        assert_eq!(pool.idle.load(Relaxed), 1);
    }
}
