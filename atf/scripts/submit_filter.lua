-- Runs a site's job_submit.lua in a twin. The filter gets Lua's pure functions and Slurm's own
-- tables, and nothing that opens a file, starts a process or loads a library.
-- atf puts the filter's text into SITE_FILTER, and its mark for a barred call into BARRED.

local reached_out

local function barred(name)
    return function()
        reached_out = name
        error(name .. " is not available in a twin", 2)
    end
end

local function only(library, name, allowed)
    return setmetatable({}, {__index = function(_, key)
        return allowed[key] and library[key] or barred(name .. "." .. tostring(key))
    end})
end

local env = {
    _VERSION = _VERSION, assert = assert, error = error, ipairs = ipairs, math = math, next = next,
    pairs = pairs, pcall = pcall, print = function() end, rawequal = rawequal, rawget = rawget,
    rawset = rawset, select = select, setmetatable = setmetatable, slurm = slurm, string = string,
    table = table, tonumber = tonumber, tostring = tostring, type = type, unpack = unpack,
    xpcall = xpcall, io = only(io, "io", {}),
    os = only(os, "os", {clock = true, date = true, difftime = true, time = true}),
    package = {path = "", cpath = ""},
}
env._G = env
for _, name in ipairs({"dofile", "load", "loadfile", "loadstring", "require"}) do
    env[name] = barred(name)
end

-- Through these fields a filter could have the job run its commands, or write its files.
local KEPT = {
    argv = true, burst_buffer = true, container = true, mail_type = true, mail_user = true,
    name = true, script = true, std_err = true, std_in = true, std_out = true, work_dir = true,
}

local function read_only(view)
    return setmetatable({}, {
        __index = function(_, key) return view[key] end, __newindex = function() end,
    })
end

local function guarded(job)
    return setmetatable({}, {
        __index = function(_, key)
            if key == "environment" or key == "spank_job_env" then return read_only(job[key]) end
            return job[key]
        end,
        __newindex = function(_, key, value) if not KEPT[key] then job[key] = value end end,
    })
end

local function bounded(action, ...)
    debug.sethook(function() error("the filter does not end") end, "", 100000000)
    local is_ok, result = pcall(action, ...)
    debug.sethook()
    return is_ok, result
end

local filter, failure
if setfenv then
    filter, failure = loadstring(" " .. SITE_FILTER, "job_submit.lua")
    if filter then setfenv(filter, env) end
else
    filter, failure = load(SITE_FILTER, "job_submit.lua", "t", env)
end
if filter then
    local is_ok, result = bounded(filter)
    if not is_ok then failure = result end
end

function slurm_job_submit(job, partitions, uid)
    local is_ok, result = false, failure
    if not failure then
        reached_out = nil
        is_ok, result = bounded(env.slurm_job_submit, guarded(job), partitions, uid)
    end
    if is_ok and not reached_out then return result end
    slurm.log_user("%s %s", BARRED, is_ok and "it calls " .. reached_out or tostring(result))
    return slurm.ERROR
end

function slurm_job_modify() return slurm.SUCCESS end
