-- Answers to queries, and what watchers are told of claims.

lazily(Inspect, function()
  local KINDS = { 'lock', 'semaphore', 'stock', lock = 1, semaphore = 2, stock = 3 }

  local function claim_info(claim, lock)
    local ask = claim.ask or {}
    return {
      token = claim.token, mode = lock and lock.mode, label = claim.label, origin = Claims.origin(claim),
      permits = ask.permits, tenant = ask.tenant, id = ask.id,
      age = duration(now - claim.since), ends_in = claim.deadline and duration(claim.deadline - now),
      detached = Claims.is_detached(claim), revoked = claim.revoked == true, lingering = claim.lingering == true,
    }
  end

  function Inspect.report(claim, what)
    for _, lock in ipairs(claim.locks or {}) do
      table.insert(changes, { key = lock.key, kind = 'lock', what = what, claim = claim_info(claim, lock) })
    end
    if claim.ask then
      table.insert(changes, { key = claim.ask.key, kind = 'semaphore', what = what, claim = claim_info(claim) })
    end
  end

  local function usage(pool, set, first_stated)
    local limit = Semaphores.limit(pool, set) or first_stated
    return { limit = limit and { limit, set and 'operator' or 'callers' }, used = pool.used, waiting = pool.waiting }
  end

  local function semaphore_usage(key)
    local pool, first = Semaphores.pool(key), claims_in('w' .. key .. '\0', 1)[1]
    return usage(pool, pool.set, first and first.ask.capacity)
  end

  local function key_info(key, kind, named)
    local record = get(({ 'l', 'p', 'g' })[kind] .. key)
    if not record then return nil end
    local info = { key = key, kind = KINDS[kind], holders = {}, waiters = {}, holder_count = 0, waiter_count = 0 }
    if kind == KINDS.lock then
      info.holders, info.waiters = Locks.holders(key, named), Locks.waiters(key, named)
      info.holder_count, info.waiter_count = record.held, record.front + record.behind - record.held
    elseif kind == KINDS.semaphore then
      info.holders, info.waiters = claims_in('h' .. key .. '\0', named), claims_in('w' .. key .. '\0', named)
      info.holder_count, info.waiter_count, info.usage = record.holders, record.waiting, semaphore_usage(key)
    else
      info.level = record
    end
    for _, claims in ipairs({ info.holders, info.waiters }) do
      for i, claim in ipairs(claims) do claims[i] = claim_info(claim, claim.locks and Locks.on(claim, key)) end
    end
    return info
  end

  function Inspect.Check(query) return { Live = Claims.find(query.key, query.token) ~= nil } end
  function Inspect.Reservation(id) return { Reservation = Stock.reservation(id) } end

  function Inspect.Stock(keys)
    for i, key in ipairs(keys) do keys[i] = Stock.level(key) end
    return { Levels = keys }
  end

  function Inspect.Show(key)
    local keys = {}
    for kind = 1, #KINDS do keys[#keys + 1] = key_info(key, kind, SHOWN_CLAIMS_MAX) end
    return { Keys = keys }
  end

  -- `after` is not before `prefix`.
  function Inspect.List(query)
    local function past(key, kind) return '(k' .. key .. '\0' .. kind .. '\255' end
    local from = query.after and past(query.after[1], KINDS[query.after[2]]) or '[k' .. query.prefix
    local keys, last_key, last_kind = {}, nil, nil
    while true do
      -- A long queue may fill this, and the next round starts past it.
      local members = call('ZRANGEBYLEX', INDEX, from, '(k' .. query.prefix .. '\255', 'LIMIT', 0, 32)
      if #members == 0 then return { Page = { keys = keys, more = false } } end
      for _, member in ipairs(members) do
        local ends = member:find('\0', 1, true)
        local key, kind = member:sub(2, ends - 1), tonumber(member:sub(ends + 1, ends + 1))
        if key ~= last_key or kind ~= last_kind then
          if #keys == query.limit then return { Page = { keys = keys, more = true } } end
          keys[#keys + 1], last_key, last_kind = key_info(key, kind, LISTED_CLAIMS_MAX), key, kind
        end
      end
      from = past(last_key, last_kind)
    end
  end

  -- Tenants come unsorted, and may be too many: Lua compares text by locale, so the client does that.
  function Inspect.Semaphore(query)
    local key, tenants, seen = query.key, {}, {}
    local lists = query.tenant and { { query.tenant } }
      or { scan('u' .. key .. '\0', SHOWN_TENANTS_MAX + 1), scan('q' .. key .. '\0') }
    for _, names in ipairs(lists) do
      for _, name in ipairs(names) do
        local ask = { key = key, tenant = name }
        local share = Semaphores.share(ask)
        local first = share.waiting > 0 and Semaphores.first_waiter(ask) or nil
        if not seen[name] then
          table.insert(tenants, { name, usage(share, Semaphores.set_quota(ask), first and first.ask.quota) })
        end
        seen[name] = true
      end
    end
    local set = get('L' .. key)
    return { Semaphore = {
      key = key, usage = semaphore_usage(key), tenants = tenants, more_tenants = false, limits = set and set.limits,
    } }
  end
end)
