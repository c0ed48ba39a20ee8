-- One run: expire what is due, apply a session's batch once, answer, publish and write back.

-- How many places in queues one run may expire, so that it does not hold the server up for long.
local budget = 2000
local batch, output = decode(ARGV[4]), {}

if meta.layout ~= LAYOUT then
  return redis.error_reply('TENURE the data under this prefix has the layout of another version of Tenure')
end

-- A server that is out of memory refuses a script's first write if that may add data, and no later
-- one. So find out, and then go on regardless: renewals and releases must still work.
local is_full = type(redis.pcall('HSET', RECORDS, 'meta', packed_meta)) == 'table'
if is_full then call('HDEL', RECORDS, '') end

local function check_memory()
  if is_full then refuse('overloaded', 'Redis has reached its maxmemory; free some memory or raise that') end
end

local function attempt(step, ...)
  local ok, outcome = pcall(step, ...)
  if ok then return { Ok = outcome } end
  if type(outcome) ~= 'table' or not outcome.kind then error(outcome, 0) end
  return { Err = outcome }
end

local function set_session_deadline(session, at)
  clear_timer(session.deadline, 's' .. me)
  put('s' .. me, session).deadline = at
  set_timer(at, 's' .. me)
end

-- Ends as many of its claims as the budget allows. Its overdue timer brings the rest back here.
local function end_session(id)
  local session, owned = get('s' .. id), 'o' .. id
  while budget > 0 do
    -- Newest first, so that its holders do not pass their keys to its own waiters.
    local last = call('ZREVRANGEBYLEX', INDEX, '(' .. owned .. '\255', '[' .. owned, 'LIMIT', 0, 1)[1]
    if not last then
      for _, claim_id in ipairs(scan('x' .. id)) do remove('x' .. id .. claim_id) end
      clear_timer(session.deadline, 's' .. id)
      put('s' .. id, nil)
      put('b' .. id, nil)
      meta.sessions = meta.sessions - 1
      return
    end
    budget = budget - Claims.orphan(get('c' .. last:sub(-16)), session.closed)
  end
end

local function expire()
  while true do
    local timer = scan('t', 1)[1]
    meta.due = timer and tonumber(timer:sub(1, 16)) or NEVER
    if meta.due > now or budget <= 0 then return end
    local kind, name = timer:sub(17, 17), timer:sub(18)
    if kind == 's' then
      end_session(name)
    elseif kind == 'c' then
      budget = budget - Claims.expire(get('c' .. name))
    elseif kind == 'B' then
      Stock.settle(name, 'expired')
      budget = budget - #get('B' .. name).items
    else
      remove('t' .. timer)
      Locks.advance(name)
    end
    budget = budget - 1
  end
end

local function forget()
  for _, member in ipairs(call('ZRANGEBYLEX', INDEX, '[f', '(f' .. digits(now), 'LIMIT', 0, 1000)) do
    remove(member)
    put(member:sub(18), nil)
    meta.remembered = meta.remembered - 1
  end
end

local function apply(number, request, digest)
  if request == 'Shed' then refuse('overloaded', 'the request was turned away under load') end
  local kind, terms = next(request)
  if kind == 'Acquire' then
    check_memory()
    return Claims.acquire(number, terms, digest, batch.redisson)
  elseif kind == 'GiveUp' then
    return Claims.give_up(terms.claim, terms.unused)
  elseif kind == 'Extend' then
    return Claims.extend(terms.claim, micros(terms.lease))
  elseif kind == 'Downgrade' then
    return Claims.downgrade(terms)
  elseif kind == 'Revoke' then
    return Claims.revoke(terms.key, terms.token, terms.force)
  elseif kind == 'SetLimits' then
    if terms.limits then check_memory() end
    return Semaphores.set_limits(terms.key, terms.limits, digest)
  elseif kind == 'Stock' then
    if terms.Add or terms.Set or terms.Reserve then check_memory() end
    local write, details = next(terms)
    return Stock[write](details)
  end
  local id, inner = terms[1], terms[2]
  local first = Claims.recall(id, digest)
  if not first then
    first = put('R' .. id, { digest = digest, reply = apply(number, inner, digest) })
    meta.remembered = meta.remembered + 1
    forget_later('R' .. id)
  -- Time left is reported as it is now: the caller counts it from the repeat.
  elseif inner.Extend then
    return Claims.standing(Claims.resolve(inner.Extend.claim))
  elseif first.reply.Reservation then
    return { Reservation = Stock.reservation(first.reply.Reservation.id) }
  end
  return first.reply
end

local function publish(topic, message)
  return redis.pcall('PUBLISH', batch.channels .. topic, encode(message))
end

local function open(terms)
  check_memory()
  -- Its releases would grant claims whose owners never heard of it.
  if type(publish('probe', {})) == 'table' then
    refuse('denied', 'this Redis user may not PUBLISH on %s*, which is how waiters are woken', batch.channels)
  end
  check_room(meta.sessions + 1, SESSIONS_MAX, 'sessions')
  meta.sessions = meta.sessions + 1
  set_session_deadline({ ttl = micros(terms.ttl), origin = terms.origin }, now + micros(terms.ttl))
  return 'Done'
end

local function renew(session)
  set_session_deadline(session, now + session.ttl)
  for _, claim in ipairs(batch.redisson and claims_in('o' .. me) or {}) do mirror(claim) end
  local revoked = scan('x' .. me)
  for i, id in ipairs(revoked) do revoked[i] = tonumber(id) end
  tell(me, { Renewed = { renewal = batch.renew, revoked = revoked } })
end

local function serve(session)
  if batch.open then tell(me, { Reply = { 0, attempt(open, batch.open) } }) end
  if batch.renew then renew(session) end
  for _, entry in ipairs(batch.requests or {}) do
    tell(me, { Reply = { entry[1], attempt(apply, entry[1], entry[2], entry[3]) } })
  end
  for _, id in ipairs(batch.recheck or {}) do Claims.recheck(id) end
  if batch.close then
    session.closed = true
    set_session_deadline(session, now)
    tell(me, 'SessionEnded')
  end
end

local is_served, answer = false, nil

local function run()
  if meta.due <= now then expire() end
  if meta.remembered > 0 then forget() end

  if batch_no > 0 then
    local session, last = get('s' .. me), call('HGET', RECORDS, 'b' .. me)
    local last_no, last_answer = 0, nil
    if last then last_no, last_answer = decode(last) end
    if not (session and session.deadline > now or not session and batch.open) then
      tell(me, 'SessionEnded')
    elseif batch_no == last_no + 1 then
      serve(session)
      is_served = true
    elseif batch_no <= last_no then
      answer = last_answer
    else
      -- A failover lost a batch. Its claims are left to expire, since their guards may not know yet.
      tell(me, 'SessionEnded')
    end
  elseif batch.query then
    local kind, query = next(batch.query)
    output.answer = attempt(Inspect[kind], query)
  else
    output.census = { sessions = meta.sessions, claims = meta.claims }
  end
  if meta.due <= now then expire() end
end

local ok, fault = pcall(run)
if not ok then
  roll_back()
  error(fault, 0)
end

-- Reporting is on from a watcher's first call until a report finds no listener.
if meta.watched and #changes > 0 and publish('changes', { changes = changes }) == 0 then
  meta.watched = false
end
if batch.watch then meta.watched = true end
output.watched = meta.watched
-- Nothing runs when a timer falls due, so those who care set an alarm and call.
output.due_in_us = meta.due < NEVER and math.max(meta.due - now, 0) or nil
if meta.due < announced_due and (meta.waiters > 0 or meta.watched) then
  publish('due', { due_in_us = output.due_in_us })
end
for session, events in pairs(mail) do
  if #events > 0 and (session ~= me or answer) then publish(session, { events = events }) end
end
output.events = mail[me]
answer = answer or encode(output)
save_meta()
flush()
if is_served and get('s' .. me) then call('HSET', RECORDS, 'b' .. me, encode(batch_no, answer)) end
return answer
