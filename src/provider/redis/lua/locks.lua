-- Lock queues. The front is one exclusive claim or a run of shared ones; the rest stand behind it.
-- A claim holds once it is in the front of all its keys.

function Locks.front(key) return 'k' .. key .. '\0001f' end
function Locks.behind(key) return 'k' .. key .. '\0001b' end

local function queue_of(key) return get('l' .. key) or { front = 0, behind = 0, held = 0 } end
local function waiting_on(queue) return queue.front + queue.behind - queue.held end

-- Kept beside the claims, or it would be stored with them.
local locks_by_key = {}

function Locks.on(claim, key)
  local locks = claim.locks
  if not locks_by_key[locks] then
    locks_by_key[locks] = {}
    for _, lock in ipairs(locks) do locks_by_key[locks][lock.key] = lock end
  end
  return locks_by_key[locks][key]
end

local function conflicts(queue, lock)
  return queue.front > 0 and (queue.exclusive or lock.mode == 'exclusive')
end

local function fits_front(queue, claim, lock)
  return not conflicts(queue, lock) and not (claim.redisson and Redisson.is_taken(lock.key))
end

local function enter_front(queue, claim, lock)
  queue.front, queue.exclusive, lock.clear = queue.front + 1, lock.mode == 'exclusive', true
  add(Locks.front(lock.key) .. digits(claim.token))
  if claim.redisson then Redisson.take(queue, claim, lock.key) end
end

local function first_unclear(claim)
  for _, lock in ipairs(claim.locks) do
    if not lock.clear then return lock end
  end
end

-- Whether a new claim could hold at once. Marks the keys that it could have.
function Locks.has_room(claim)
  for _, lock in ipairs(claim.locks) do
    local queue = queue_of(lock.key)
    lock.clear = queue.behind == 0 and fits_front(queue, claim, lock)
  end
  return not first_unclear(claim)
end

function Locks.check_waiters(claim)
  for _, lock in ipairs(claim.locks) do
    check_room(waiting_on(queue_of(lock.key)) + 1, WAITERS_PER_KEY_MAX, format('waiters on %q', lock.key))
  end
end

function Locks.join(claim)
  for _, lock in ipairs(claim.locks) do
    local queue = put('l' .. lock.key, queue_of(lock.key))
    if lock.clear then
      enter_front(queue, claim, lock)
    else
      queue.behind = queue.behind + 1
      add(Locks.behind(lock.key) .. digits(claim.token))
      if claim.redisson then Redisson.retry_at_expiry(queue, lock.key) end
    end
  end
end

function Locks.hold(claim)
  for _, lock in ipairs(claim.locks) do
    local queue = put('l' .. lock.key, queue_of(lock.key))
    queue.held = queue.held + 1
  end
end

-- Moves claims to the front while they fit, and grants those that lack no other key.
function Locks.advance(key)
  local queue = put('l' .. key, queue_of(key))
  while queue.behind > 0 and not (queue.front > 0 and queue.exclusive) do
    local claim = claims_in(Locks.behind(key), 1)[1]
    local lock = Locks.on(claim, key)
    if not fits_front(queue, claim, lock) then
      if claim.redisson then Redisson.retry_at_expiry(queue, key) end
      break
    end
    queue.behind = queue.behind - 1
    remove(Locks.behind(key) .. digits(claim.token))
    enter_front(queue, claim, lock)
    save(claim)
    if not first_unclear(claim) then Claims.wake(claim) end
  end
  if queue.front + queue.behind == 0 then put('l' .. key, nil) end
end

function Locks.leave(claim)
  for _, lock in ipairs(claim.locks) do
    local queue = queue_of(lock.key)
    if lock.clear then
      queue.front, queue.held = queue.front - 1, queue.held - (claim.held and 1 or 0)
      remove(Locks.front(lock.key) .. digits(claim.token))
      if claim.redisson then Redisson.give_back(queue, lock.key) end
    else
      queue.behind = queue.behind - 1
      remove(Locks.behind(lock.key) .. digits(claim.token))
    end
    Locks.advance(lock.key)
  end
end

function Locks.downgrade(claim)
  local was_exclusive = false
  for _, lock in ipairs(claim.locks) do
    was_exclusive, lock.mode = was_exclusive or lock.mode == 'exclusive', 'shared'
    if lock.clear then queue_of(lock.key).exclusive = false end
  end
  if not was_exclusive then return end
  save(claim)
  report(claim, 'downgraded')
  for _, lock in ipairs(claim.locks) do Locks.advance(lock.key) end
end

function Locks.holders(key, most)
  local queue, holders = queue_of(key), {}
  -- A claim in the front may still wait for another key.
  for _, claim in ipairs(claims_in(Locks.front(key), most and most + queue.front - queue.held)) do
    if claim.held and #holders < (most or NEVER) then table.insert(holders, claim) end
  end
  return holders
end

function Locks.waiters(key, most)
  local queue, waiters = queue_of(key), {}
  for _, claim in ipairs(queue.front > queue.held and claims_in(Locks.front(key)) or {}) do
    if not claim.held and #waiters < most then table.insert(waiters, claim) end
  end
  for _, claim in ipairs(queue.behind > 0 and claims_in(Locks.behind(key), most - #waiters) or {}) do
    table.insert(waiters, claim)
  end
  return waiters
end

-- The key that holds a claim up, the rule, a claim in the way, and how many wait there.
function Locks.obstacle(claim)
  local lock = first_unclear(claim)
  local key, queue = lock.key, queue_of(lock.key)
  local rival
  if conflicts(queue, lock) then
    rival = Locks.holders(key, 1)[1] or claims_in(Locks.front(key), 1)[1]
  else
    rival = claims_in(Locks.behind(key), 1)[1]
  end
  return key, 'conflict', rival ~= claim and rival or nil, waiting_on(queue)
end
